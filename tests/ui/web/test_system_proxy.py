"""The switch for the desktop's proxy setting."""

from playwright.sync_api import expect

from tests.lab.machine import need
from tests.ui.web.browser import answer, card, visit


def test_the_guide_offers_the_switch_and_settings_turn_it_off(lab, turnout, browser):
    turnout.env |= {"XDG_CURRENT_DESKTOP": "GNOME", "GSETTINGS_BACKEND": "keyfile"}
    turnout.env["XDG_DATA_DIRS"] += ":/usr/share"  # for the schemas

    def mode():
        command = (need("gsettings"), "get", "org.gnome.system.proxy", "mode")
        return lab.host.run(*command, env=turnout.env).strip()

    def without_root(route):
        route.fulfill(json={"gateway_problem": "it needs root", "encrypted": False})

    turnout.serve("socks", nodes=["socks"])
    page = browser.open()
    page.route("**/v1/setup", without_root)
    page.reload()
    visit(page, "welcome/protect")
    expect(card(page, "System proxy")).to_contain_text("ignore the setting are not covered")
    switch = page.get_by_role("switch", name="System proxy")
    switch.click()
    expect(card(page, "System proxy")).to_contain_text("The old setting comes back")
    assert mode() == "'manual'"

    visit(page, "settings/protection")
    expect(card(page, "Pause")).to_be_visible()
    switch.click()
    answer(page, "Turn it off")
    expect(card(page, "System proxy")).not_to_contain_text("The old setting comes back")
    assert mode() == "'none'"
