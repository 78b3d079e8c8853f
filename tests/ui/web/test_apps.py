"""Choosing applications, from the first run on."""

from playwright.sync_api import expect

from tests.ui.web.browser import answer, button, card, saved_rules, tick_box, visit
from tests.ui.web.desktop import ICON

SAVED = "Everything is saved"


def save(page):
    button(page, "Save").click()
    expect(page.get_by_text(SAVED)).to_be_visible()


def test_a_tick_moves_that_apps_traffic_but_not_its_lan(turnout, lab, desktop, browser):
    chat, game = desktop.install("chat", "Chat", "Chat", ICON), desktop.install("game", "Arcade")
    site = lab.site("www.news.example")
    lab.internet.ip("address add 10.9.9.9/32 dev lo")  # a private address that answers
    turnout.serve("gateway", mode="inclusive", nodes=["socks"], gateway={"offload": True})
    page = browser.open("apps")
    assert desktop.route(chat, site.name) == "direct"

    tick_box(page, "Chat").check()
    assert desktop.route(chat, site.name) == "direct"
    save(page)
    assert [desktop.route(app, site.name) for app in (chat, game)] == ["socks", "direct"]
    assert desktop.route(chat, "10.9.9.9") == "direct"
    expect(page.locator("img.app-icon[src^='blob:']")).to_have_count(1)

    visit(page, "dashboard")
    row = card(page, "Apps via VPN").get_by_role("button", name="Chat")
    row.click()
    expect(card(page, "Apps via VPN").get_by_text("Your choice")).to_be_visible()
    expect(card(page, "Apps direct").get_by_role("button", name="Arcade")).to_be_visible()

    visit(page, "apps")
    page.get_by_role("radio", name="Ticked apps skip the VPN").check()
    expect(tick_box(page, "Chat")).not_to_be_checked()  # it keeps its route, so it loses its tick
    tick_box(page, "Chat").check()
    save(page)
    assert [desktop.route(app, site.name) for app in (chat, game)] == ["direct", "socks"]


def test_the_first_run_leads_to_a_working_split(turnout, lab, desktop, browser):
    chat, game = desktop.install("chat", "Chat"), desktop.install("game", "Arcade")
    turnout.configure(mode="inclusive", nodes=[])
    turnout.start()
    page = browser.open()
    expect(page.locator("h1")).to_have_text("Welcome to Turnout")
    expect(button(page, "Next")).to_be_disabled()

    link = page.get_by_label("Link or WireGuard file")
    link.fill("pigeon://coop")
    button(page, "Add server").click()
    expect(page.get_by_role("alert").filter(has_text="Server vpn:")).to_be_visible()
    expect(link).to_have_value("pigeon://coop")
    link.fill(lab.socks.link)
    button(page, "Add server").click()
    expect(page.get_by_text("Working,")).to_be_visible()
    button(page, "Next").click()
    tick_box(page, "Chat").check()
    button(page, "Save and go on").click()

    expect(card(page, "Encryption")).to_be_visible()
    page.get_by_role("switch", name="Gateway").click()
    expect(page.get_by_role("timer")).to_be_visible()
    assert "gateway" not in turnout.config.read_text()
    answer(page, "Keep it")
    expect(page.get_by_text("A change is on trial")).to_be_hidden()
    expect(page.get_by_role("radio", name="If Turnout crashes")).to_be_checked()
    page.get_by_role("radio", name="Nothing goes direct").click()
    answer(page, "Lock down")
    answer(page, "Undo")
    expect(page.get_by_text("Undone.", exact=True)).to_be_visible()
    button(page, "Next").click()

    site = lab.site()
    assert [desktop.route(app, site.v4) for app in (chat, game)] == ["socks", "direct"]
    expect(page.get_by_text("It works")).to_be_visible()
    button(page, "Finish").click()
    expect(page.locator("h1")).to_have_text("Dashboard")
    status = turnout.status()
    assert (status["gateway"], status["kill_switch"], status["reverts_at"]) == (True, "on", None)


def test_bulk_choices_survive_a_stale_write_and_are_not_dropped_unasked(turnout, desktop, browser):
    for name, category in [("Surf", "WebBrowser"), ("Chess", "Game"), ("Go", "Game")]:
        desktop.install(f"lab-{name.lower()}", name, category)
    desktop.install("lab-spy", "Spy", "Game")
    turnout.serve("socks", "app:lab-spy -> block", mode="inclusive", nodes=["socks"])
    page = browser.open("apps")
    page.get_by_label("Search apps").fill("lab-")
    expect(page.get_by_text("4 apps, 0 ticked")).to_be_visible()
    for control, ticked in [
        (tick_box(page, "Whole category: Games"), 2),
        (button(page, "Invert"), 1),
        (button(page, "Tick all"), 3),  # the blocked one stays blocked
        (button(page, "Tick none"), 0),
        (button(page, "Use the privacy preset"), 1),
        (button(page, "Cancel"), 0),
        (tick_box(page, "Chess"), 1),
    ]:
        control.click()
        expect(page.get_by_text(f"4 apps, {ticked} ticked")).to_be_visible()

    page.get_by_role("link", name="Rules").click()
    answer(page, "Cancel")
    assert page.url.endswith("#/apps")

    def edit_elsewhere_first(route):
        turnout("st", "add", "bank.example", "--via", "direct")
        route.continue_()

    page.route("**/v1/apps/routes", edit_elsewhere_first, times=1)
    button(page, "Save").click()
    expect(page.get_by_text("changed somewhere else")).to_be_visible()
    expect(tick_box(page, "Chess")).to_be_checked()
    save(page)
    assert len(rules := saved_rules(turnout)) == 3
    assert any(rule.startswith("app:lab-chess not private") for rule in rules)

    button(page, "Favourite: Go").click()
    button(page, "Favourites").click()
    expect(page.locator(".row.app")).to_have_text(["GoDirect"])
    button(page, "Reset").click()
    answer(page, "Reset")
    save(page)
    assert saved_rules(turnout) == ["bank.example -> direct"]
