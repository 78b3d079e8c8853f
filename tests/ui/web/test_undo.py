"""A rule is switched off and edited, and mistakes are taken back, while traffic is watched."""

from playwright.sync_api import expect

from tests.lab.clients import REFUSED
from tests.ui.web.browser import DESKTOP, PHONE, answer, button, tick_box


def test_a_rule_is_switched_off_edited_and_brought_back(turnout, lab, browser):
    bank, news = lab.site("www.bank.example"), lab.site("www.news.example")
    client = turnout.serve("socks", "bank.example -> block", "shop.example", nodes=["socks"])
    before = turnout.config.read_text()

    def routes():
        return client.route(bank.name), client.route(news.name)

    page = browser.open("rules", viewport=PHONE)
    first, dialog = page.locator(".rule").first, page.get_by_role("dialog")
    assert routes() == (REFUSED, "socks")

    tick_box(page, "Use rule bank.example").press("Space")
    expect(first).to_contain_text("Off")
    expect(tick_box(page, "Use rule bank.example")).to_be_focused()
    assert routes() == ("socks", "socks")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    button(page, "Edit rule bank.example").click()
    dialog.get_by_label("What it matches").fill("ne*ws.example")
    button(dialog, "Save").click()
    expect(dialog).to_contain_text("may only start a name")
    dialog.get_by_label("What it matches").fill("news.example")
    dialog.get_by_role("combobox").select_option("direct")
    answer(page, "Save")
    assert routes() == ("socks", "socks")
    tick_box(page, "Use rule news.example").click()
    expect(first).not_to_contain_text("Off")
    assert routes() == ("socks", "direct")

    page.set_viewport_size(DESKTOP)
    turnout("st", "edit", "1", "--via", "tunnel")
    button(page, "Undo the last change").click()
    expect(dialog).to_contain_text("lets news.example go direct")
    expect(button(dialog, "Cancel")).to_be_focused()
    answer(page, "Cancel")
    assert routes() == ("socks", "socks")
    assert "Took back: Changed rule 1" in turnout("undo")
    assert routes() == ("socks", "direct")

    for change in ("Switched on rule 1", "Changed rule off1", "Switched off rule 1"):
        button(page, "Undo the last change").click()
        expect(dialog).to_contain_text(change)
        answer(page, "Take it back")
        expect(page.get_by_text(f"Took back: {change}")).to_be_visible()
    expect(first).to_contain_text("bank.example")
    assert routes() == (REFUSED, "socks") and turnout.config.read_text() == before
