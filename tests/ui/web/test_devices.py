"""A household's jobs on the Devices screen, each checked against the device's real traffic."""

from datetime import datetime, timedelta

from playwright.sync_api import expect

from tests.lab.clients import REFUSED, Client
from tests.lab.plan import LAN_HOST
from tests.ui.web.browser import DESKTOP, PHONE, answer, button, saved_rules
from tests.ui.web.test_layout import check_fit


def test_a_device_is_named_routed_blocked_and_scheduled_in_two_taps(turnout, lab, browser):
    site = lab.site()
    turnout.serve("gateway", nodes=["socks"], gateway={"lan": ["lan0"]})
    guest = Client(lab.lan)
    assert guest.route(site.v4) == "socks"
    page = browser.open("devices", viewport=PHONE, has_touch=True)
    row, dialog = page.locator("button.device"), page.get_by_role("dialog")

    def check(shown, taken):
        expect(row.locator(".badge")).to_have_text(shown)
        assert {guest.route(address) for address in site.addresses} == {taken}

    def choose(action):
        row.click()
        answer(page, action)

    expect(row).to_contain_text(LAN_HOST.v4)
    check("VPN", "socks")
    choose("Direct")
    check("Direct", "direct")
    row.click()
    dialog.get_by_label("Name").fill("<b>")
    button(dialog, "Save name").click()
    expect(dialog.get_by_role("alert")).to_contain_text("cannot name a device")
    name = "Zoë's tablet ".ljust(64, "W")
    dialog.get_by_label("Name").fill(name)
    answer(page, "Save name")
    expect(row).to_contain_text(name)
    choose("Block")
    check("Blocked", REFUSED)
    choose("Unblock")
    check("Direct", "direct")

    row.click()
    for label, hours in (("Block from", -3), ("Until", 3)):
        dialog.get_by_label(label).fill(f"{datetime.now() + timedelta(hours=hours):%H:%M}")
    answer(page, "Set schedule")
    check("Blocked", REFUSED)
    row.click()
    check_fit(page)
    page.set_viewport_size(DESKTOP)
    answer(page, "Remove schedule")
    choose("By the rules")
    assert not saved_rules(turnout)
    check("VPN", "socks")
