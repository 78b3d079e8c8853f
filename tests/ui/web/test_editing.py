"""What is saved is what was meant, and a save that says it worked changes the traffic."""

from playwright.sync_api import expect

from tests.lab.clients import REFUSED
from tests.ui.web.browser import DESKTOP, PHONE, answer, button, card, saved_rules, visit
from tests.waiting import eventually

TICKED = "user:0 not private -> tunnel"  # takes all of the test's traffic, as an app's rule does


def upload(scope, name, text):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    scope.get_by_label("Choose a file").set_input_files(file)


def test_lists_and_rules_are_saved_as_meant(turnout, lab, browser):
    ads, bank, shop = map(lab.site, ("ads.example", "www.bank.example", "shop.example"))
    client = turnout.serve("socks", TICKED, mode="inclusive", nodes=["socks"])
    page = browser.open("settings/lists", viewport=PHONE)
    form, dialog = card(page, "Add a list"), page.get_by_role("dialog")
    form.get_by_label("Name", exact=True).fill("ads")
    form.get_by_label("Route for its sites").select_option("block")
    form.get_by_label("Web address").fill("http://127.0.0.1:9/ads.txt")
    button(page, "Add list").click()
    expect(form).to_contain_text("gave no list")
    for text, cause in ("", "is empty"), ("<html>", "HTML page"), ("# none\n", "no entries"):
        upload(form, "ads.txt", text)
        button(page, "Add list").click()
        expect(form).to_contain_text(cause)
        button(form, "Use an address").click()
    assert "list" not in turnout.config.read_text()
    assert client.route(ads.name) == "socks"

    upload(form, "ads.txt", f"# {'-' * 97}\n" * 35_000 + "ads.example\n")
    button(page, "Add list").click()
    expect(card(page, "Lists")).to_contain_text("1 entry")
    assert client.route(ads.name) == REFUSED
    button(page, "Replace ads").click()
    upload(dialog, "new.txt", "shop.example\nother.example\n")
    answer(page, "Replace")
    assert [client.route(site.name) for site in (ads, shop)] == ["socks", REFUSED]

    visit(page, "rules")
    typed, form = page.get_by_label("Site, address or condition"), card(page, "Add a rule")
    for text, hint in [
        ("app:Google Chrome", 'write app:"Google Chrome"'),
        ("netflix", "netflix.com"),
        ("https://www.bank.com/login", "write bank.com for all of it"),
    ]:
        typed.fill(text)
        expect(form).to_contain_text(hint)

    def edit_by_hand(old, new):
        turnout.config.write_text(turnout.config.read_text().replace(old, new))

    form.get_by_role("combobox", name="Route").select_option("direct")
    form.get_by_role("combobox", name="Position").select_option("last")
    typed.fill("bank.example")
    expect(form).to_contain_text(f"except where rule 2 ('{TICKED}')")
    form.get_by_role("combobox", name="Position").select_option("auto")
    expect(form).to_contain_text("Adds rule 2")
    edit_by_hand("list:ads -> block", "list:ads -> direct")
    typed.press("Enter")
    expect(typed).to_have_value("")
    assert [client.route(site.name) for site in (bank, shop)] == ["direct", "direct"]

    # Another tab's rule is not overwritten on the strength of an older preview.
    typed.fill(ads.name)
    expect(form).to_contain_text("Adds rule 3")
    turnout("st", "add", ads.name, "--via", "block")
    typed.press("Enter")
    expect(form).to_contain_text("There is already a rule")
    assert client.route(ads.name) == REFUSED
    button(form, "Change rule").click()
    expect(typed).to_have_value("")
    assert client.route(ads.name) == "direct"

    # Keys pressed during a save count, and a new comment in the file stops no save.
    edit_by_hand("split_tunnel:", "# mine\nsplit_tunnel:")
    held = []
    page.route("**/v1/edit", lambda route: held.append(route), times=1)
    handle = button(page, "Move rule user:0 not private")
    with page.expect_request("**/v1/edit"):
        handle.press("ArrowUp")
    handle.press("ArrowUp")
    handle.press("ArrowUp")
    eventually(lambda: page.title() and held, "the save is held")
    held[0].continue_()
    eventually(lambda: page.title() and saved_rules(turnout)[0] == TICKED, "all keys count")
    expect(page.locator(".rule").nth(2)).to_contain_text("does not apply to what rule 1")
    assert client.route(bank.name) == "socks"
    assert "# mine" in turnout.config.read_text()

    page.set_viewport_size(DESKTOP)
    turnout("profile", "save", "travel")
    visit(page, "settings/profiles")
    statuses = []
    page.on("response", lambda response: statuses.append(response.status))
    button(page, "Use travel").dblclick()
    expect(button(page, "travel is in use")).to_be_visible()
    assert 409 not in statuses
