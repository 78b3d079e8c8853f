"""A fresh machine for each module, and the package that `make deb` built for it."""

import fcntl
import os
import sys

import pytest

from booted import image
from booted.guest import Guest
from tests.lab.network import open_lab
from turnout import __version__

SUITE, ARCH = os.environ["SUITE"], os.environ["ARCH"]


def pytest_collection_modifyitems(items):
    for item in items:  # each wait has a limit of its own
        item.add_marker(pytest.mark.timeout(0))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (guest := item.funcargs.get("guest")) and guest.process.poll() is None:
        journal = guest.attempt("sudo journalctl -u turnout -u turnout-guard -n 80").stdout
        report.sections.append(("journal", journal))
        report.sections.append(("console", guest.console.read_text(errors="replace")[-1000:]))
    return report


def pytest_runtest_logreport(report):
    if report.failed:  # at once, since the summary may be half an hour away
        print(f"\n{report.longreprtext}", file=sys.__stderr__)


@pytest.fixture(scope="module")
def lab():
    with open_lab() as opened:
        yield opened


@pytest.fixture(scope="module")
def guest(lab):
    with open(image.__file__) as lock:  # modules run side by side, and one builds for all
        fcntl.flock(lock, fcntl.LOCK_EX)
        built = image.build(SUITE, ARCH)
    return Guest(lab, built)


@pytest.fixture(scope="session")
def package():
    return next((image.CHECKOUT / "dist" / SUITE).glob(f"turnout_{__version__}-1_{ARCH}.deb"))
