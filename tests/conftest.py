"""Fixtures for the namespace lab, and the rule that CI skips nothing."""

import os
import signal

import pytest

pytest.register_assert_rewrite("tests.lab", "tests.wine")


def pytest_configure(config):
    config.addinivalue_line("markers", "other_os: needs another system, so CI may skip it")
    # A shell's background job ignores SIGINT, and so would every program that a test starts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def forbid_skip(report, node):
    in_ci = os.environ.get("CI") == "true"
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if in_ci and skipped and not node.get_closest_marker("other_os"):
        report.outcome = "failed"
        report.longrepr = f"CI must run every test. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return forbid_skip((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return forbid_skip((yield), collector)


@pytest.fixture
def lab():
    """A fresh private network: see `tests.lab.network`."""
    from tests.lab.network import open_lab  # the lab does not import on every system

    with open_lab() as opened:
        yield opened


@pytest.fixture
def turnout(lab):
    """The real program on the lab's `host`, not yet started."""
    from tests.lab.program import Turnout

    program = Turnout(lab)
    yield program
    print(program.output)
    assert "Traceback" not in program.output


@pytest.fixture
def windows():
    """A fresh Windows under Wine, with this checkout installed: see `tests.wine.windows`."""
    from tests.wine.installation import open_windows

    with open_windows() as opened:
        yield opened


def pytest_collection_modifyitems(items):
    for item in items:
        if "windows" in getattr(item, "fixturenames", ()):
            # The first of them builds the wheel and the prefix, and the others wait for it.
            item.add_marker(pytest.mark.timeout(1200))
