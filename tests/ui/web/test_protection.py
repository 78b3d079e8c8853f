"""Blocked names, the switches and their trials, and what the page says along the way."""

from playwright.sync_api import expect

from tests.lab.clients import Client
from tests.system.test_switches import is_shut
from tests.ui.web.browser import PHONE, answer, button, card, visit
from tests.waiting import eventually


def test_a_blocked_name_is_found_and_the_switches_say_what_they_do(turnout, lab, browser):
    ads, site, guest = lab.site("cdn.ads.example"), lab.site(), Client(lab.lan)
    settings = {"nodes": ["socks"], "gateway": {"lan": ["lan0"]}, "kill_switch": "on"}
    turnout.serve("gateway", "ads.example -> block", **settings)
    page = browser.open("flows")
    assert guest.resolve(ads.name) == []
    button(page, "Recent").click()
    page.get_by_label("Filter by site").fill("blocked cdn")
    expect(page.locator(".flow")).to_contain_text("Rule 1: ads.example")
    button(page, f"Unblock {ads.name}").click()
    answer(page, "Add rule")
    assert guest.route(ads.name) == "socks" and guest.resolve("other.ads.example") == []
    page.get_by_label("Filter by site").fill("vpn cdn")
    expect(page.locator(".flow")).to_contain_text(ads.name)

    visit(page, "settings/protection")
    saved, gateway = turnout.config.read_text(), page.get_by_role("switch", name="Gateway")
    gateway.click()
    expect(page.get_by_role("dialog")).to_contain_text("lose the internet")
    button(page, "Keep blocking").click()
    expect(page.get_by_role("timer")).to_be_visible()
    assert is_shut(lab, lab.host, site)
    answer(page, "Undo")
    expect(page.get_by_text("Undone.", exact=True)).to_be_visible()
    assert Client(lab.host).route(site.v4) == "socks" and turnout.config.read_text() == saved
    gateway.click()
    answer(page, "Turn both off")
    expect(page.get_by_role("radio", name="everything goes direct")).to_be_checked()
    eventually(lambda: not is_shut(lab, lab.host, site), "the way out is open")

    tried = turnout("kill-switch", "on", "--revert-after", "1h")
    assert "off from most of the internet" in tried
    page.set_viewport_size(PHONE)
    saved = turnout.config.read_text()
    expect(card(page, "Kill switch")).to_contain_text("have no internet")
    page.get_by_role("radio", name="Nothing goes direct").click()
    button(page, "Lock down").click()
    expect(page.get_by_role("timer")).to_be_visible()
    answer(page, "Undo")
    eventually(lambda: not is_shut(lab, lab.host, site), "both trials are undone")
    assert turnout.config.read_text() == saved

    turnout("gateway", "on")
    turnout("kill-switch", "on")
    expect(page.get_by_role("radio", name="If Turnout crashes")).to_be_checked()
    turnout.kill()
    away = page.locator(".banner", has_text="not answering")
    expect(away).to_contain_text("most of the internet is blocked")
    expect(away).to_contain_text("sudo turnout down")
    assert is_shut(lab, lab.host, site)


def test_messages_are_plain_and_brief_and_searches_forgive(turnout, desktop, browser):
    desktop.install("lab-editor", "Éditeur Søren")
    rules = ["bank.example", "www.bank.example", "bücher.example -> tunnel"]
    turnout.serve("socks", *rules, nodes=["socks"])
    page = browser.open("welcome", viewport=PHONE)
    page.get_by_label("Link or WireGuard file").fill("pigeon://coop")
    button(page, "Add server").click()
    expect(card(page, "Add a server").get_by_role("alert")).to_contain_text("not a share link")
    assert turnout.config.name not in page.inner_text("body")
    button(page, "Next").click()
    expect(page.get_by_label("Search apps")).to_be_visible()
    page.reload()
    page.get_by_label("Search apps").fill("soren editeur")
    expect(page.get_by_text("1 app, 0 ticked")).to_be_visible()

    visit(page, "rules")
    rows = page.get_by_role("list", name="Rules in order").get_by_role("listitem")
    for words, found in [("direct", 2), ("VPN", 1), ("bank", 2), ("bücher", 1), ("", 3)]:
        page.get_by_label("Filter rules").fill(words)
        expect(rows).to_have_count(found)

    def add(rule, place):
        page.get_by_label("Site, address or condition").fill(rule)
        page.get_by_label("Position").select_option(place)
        button(page, "Add rule").click()
        expect(page.get_by_label("Site, address or condition")).to_have_value("")

    warning = page.locator(".toast.warning")
    add("shop.example", "first")  # which moves the rule that was warned of already
    expect(rows).to_have_count(4)
    assert warning.count() == 0
    page.evaluate("window.setTimeout = () => 0")  # so that only its cause can end a message
    add("www.shop.example -> direct", "last")
    expect(warning).to_have_count(1)
    assert turnout.config.name not in page.inner_text("body")
    assert page.locator(".toasts").bounding_box()["height"] < PHONE["height"] / 3
    turnout("st", "remove", "shop.example")
    expect(warning).to_have_count(0)
