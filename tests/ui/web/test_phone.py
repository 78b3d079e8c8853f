"""A phone on the LAN pairs with the router, and still runs it when nothing else gets through."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.lab.plan import HOST, LAN_GATEWAY, LAN_HOST
from tests.system.test_web_on_lan import Phone, dial
from tests.ui.web.browser import PHONE, Browser, answer, button, card
from tests.ui.web.test_layout import check_fit
from tests.waiting import eventually

TABS_FIT = """() => [...document.querySelectorAll(".tabs a")].every((tab) =>
    tab.getBoundingClientRect().right <= innerWidth + 0.5 && tab.scrollWidth <= tab.clientWidth)"""


def test_a_blocked_phone_runs_a_router_that_is_cut_off(playwright, lab, turnout):
    lab.internet.ip(f"route add {LAN_GATEWAY.v4} via {HOST.v4}")
    turnout.serve(
        "gateway",
        f"from:{LAN_HOST.v4} -> block",
        nodes=[("home", lab.socks.link)],
        gateway={"lan": ["lan0"], "offload": True},
        kill_switch="lockdown",
        web={"address": LAN_GATEWAY.v4},
    )
    lab.socks.kill()
    with contextlib.closing(Browser(playwright, lab, turnout, lab.lan)) as browser:

        def open_on_phone(link):
            return browser.open(
                link=link, viewport=PHONE, has_touch=True, is_mobile=True, ignore_https_errors=True
            )

        shown = turnout("web", "--pair")
        assert "█" in shown and "fingerprint" in shown
        page = open_on_phone(next(word for word in shown.split() if word.startswith("https:")))
        assert "ticket" not in page.url
        with pytest.raises(ConnectionRefusedError):
            dial(lab.internet, LAN_GATEWAY.v4)

        page.get_by_role("navigation", name="Screens").get_by_role("link", name="Settings").tap()
        page.get_by_role("link", name="Phones").tap()
        expect(card(page, "Paired phones")).to_contain_text("(this device)")
        check_fit(page)
        for viewport in ({"width": 320, "height": 640}, PHONE):
            page.set_viewport_size(viewport)
            eventually(lambda: page.evaluate(TABS_FIT), "the tabs fit")
        button(page, "Pair a phone").tap()
        dialog = page.get_by_role("dialog")
        expect(dialog.get_by_role("img", name="QR code")).to_be_visible()
        check_fit(page)
        second = open_on_phone(dialog.get_by_text("#ticket=").inner_text())
        expect(dialog).to_contain_text("Paired:")
        answer(page, "Done")

        card(page, "Paired phones").get_by_role("listitem").last.get_by_role("button").tap()
        answer(page, "Sign out")
        expect(second.locator("h1")).to_have_text("You are signed out")
        expect(second.locator("main")).to_contain_text("turnout web --pair")

        turnout("gateway", "off")
        page.reload()
        button(page, "Sign out").tap()
        answer(page, "Sign out")
        expect(page.locator("h1")).to_have_text("You are signed out")
        assert Phone(lab.lan).is_served()
    assert not browser.log_throttle
    assert "Traceback" not in turnout.output
