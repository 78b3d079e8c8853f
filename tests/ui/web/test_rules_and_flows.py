"""The screens for experts."""

from playwright.sync_api import expect

from tests.lab.clients import REFUSED, route_of
from tests.ui.web.browser import answer, button, card, saved_rules, visit
from tests.waiting import eventually


def centre(element):
    box = element.bounding_box()
    return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}


def test_rules_are_checked_added_reordered_and_explained(turnout, lab, browser):
    bank = lab.site("www.bank.example")
    client = turnout.serve("socks", "bank.example", "shop.example", nodes=["socks"])
    page = browser.open("rules", has_touch=True)
    typed, form = page.get_by_label("Site, address or condition"), card(page, "Add a rule")
    typed.fill("ex*ample.com")
    expect(typed).to_have_attribute("aria-invalid", "true")
    expect(form).to_contain_text("may only start a name")
    form.get_by_role("combobox", name="Route").select_option("block")
    typed.fill(bank.name)
    expect(form).to_contain_text("shadowed by rule 1")

    # A live refresh disturbs neither the text nor the focus.
    rows = page.locator(".rule")
    assert client.route(bank.name) == "direct"
    expect(rows.first).to_contain_text("1 hit")
    expect(typed).to_be_focused()
    page.keyboard.press("Enter")
    expect(rows.nth(2)).to_contain_text("shadowed by rule 1")

    def comes_to(place):
        eventually(lambda: bank.name in saved_rules(turnout)[place - 1], "the move is saved")
        expect(page.locator(".moving")).to_have_count(0)
        expect(rows.nth(place - 1)).to_contain_text(bank.name)

    handle = button(page, f"Move rule {bank.name}")
    handle.press("ArrowUp")
    handle.press("ArrowUp")
    comes_to(1)
    expect(handle).to_be_focused()
    assert client.route(bank.name) == REFUSED

    page.get_by_label("Site or address").fill(bank.name)
    button(page, "Check").click()
    expect(card(page, "Where would this go?")).to_contain_text(f"Rule 1: {bank.name} -> block")

    start, below = centre(handle), centre(rows.nth(2))["y"] + 15
    page.mouse.move(**start)
    page.mouse.down()
    page.mouse.move(start["x"], below, steps=3)
    expect(rows.nth(2)).to_contain_class("moving")
    page.mouse.up()
    comes_to(3)

    screen = page.context.new_cdp_session(page)
    start, above = centre(handle), centre(rows.nth(1))["y"] - 15
    for kind, points in [("touchStart", [start]), ("touchMove", [start | {"y": above}])]:
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(rows.nth(1)).to_contain_class("moving")
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    comes_to(2)

    handle.click()
    page.get_by_label("New position").fill("1")
    answer(page, "Move")
    comes_to(1)

    remove = button(page, f"Remove rule {bank.name}")
    remove.click()
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(button(page, "Close dialog")).to_be_focused()
    page.keyboard.press("Escape")
    expect(remove).to_be_focused()
    remove.click()
    answer(page, "Remove")
    expect(rows).to_have_count(2)
    assert client.route(bank.name) == "direct"


def test_flows_are_filtered_closed_and_turned_into_rules(turnout, lab, browser):
    bank, news = lab.site("www.bank.example"), lab.site("www.news.example")
    client = turnout.serve("socks", "bank.example", nodes=["socks"])
    page = browser.open("flows")
    to_bank, to_news = client.connect(bank.name), client.connect(news.name)
    rows = page.locator(".flow")
    expect(rows).to_have_count(2)

    page.get_by_label("Filter by").fill("BANK")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("Rule 1: bank.example")
    button(page, f"Close {bank.name}:4000").click()
    answer(page, "Close it")
    expect(rows).to_have_count(0)
    assert (route_of(to_bank), route_of(to_news)) == (REFUSED, "socks")

    page.get_by_label("Filter by").fill("")
    button(page, f"Make a rule from {news.name}:4000").press("r")
    expect(page.get_by_role("dialog")).to_contain_text("news.example goes direct")
    answer(page, "Add rule")
    assert saved_rules(turnout)[0] == "news.example -> direct"
    assert client.route(news.name) == "direct"

    visit(page, "flows/bank")
    button(page, "Recent").click()
    expect(rows).to_have_count(1)
