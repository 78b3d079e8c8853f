import pytest

from tests.lab.machine import TIMEOUT
from tests.ui.web.browser import Browser
from tests.ui.web.desktop import Desktop


# No wider: the driver keeps an event loop running in this thread, which other tests need free.
@pytest.fixture(scope="module")
def playwright():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as driver:
        yield driver


@pytest.fixture
def desktop(lab, turnout):
    installed = Desktop(lab)
    turnout.env["XDG_DATA_DIRS"] = str(installed.share)
    return installed


@pytest.fixture
def browser(playwright, lab, turnout, desktop):
    opened = Browser(playwright, lab, turnout)
    yield opened
    opened.close()
    assert not opened.log_throttle
