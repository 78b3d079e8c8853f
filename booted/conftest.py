"""A fresh machine for each module, and the package that `make deb` built for it."""

import os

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
    if report.failed and (guest := item.funcargs.get("guest")):
        journal = guest.attempt("sudo journalctl -u turnout -u turnout-guard -n 80").stdout
        report.sections.append(("journal", journal))
        report.sections.append(("console", guest.console.read_text(errors="replace")[-3000:]))
    return report


@pytest.fixture(scope="module")
def lab():
    with open_lab() as opened:
        yield opened


@pytest.fixture(scope="module")
def guest(lab):
    return Guest(lab, image.build(SUITE, ARCH))


@pytest.fixture(scope="session")
def package():
    return next((image.CHECKOUT / "dist" / SUITE).glob(f"turnout_{__version__}-1_{ARCH}.deb"))
