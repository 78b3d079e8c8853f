"""Servers, lists, profiles and the pause; and the page's link to the daemon."""

import yaml
from playwright.sync_api import expect

from tests.lab.clients import REFUSED
from tests.ui.web.browser import answer, button, card, visit


def upload(scope, name, text):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    scope.get_by_label("Choose a file").set_input_files(file)


def test_servers_lists_profiles_and_the_pause(turnout, lab, browser):
    site, ads = lab.site(), lab.site("ads.example")
    client = turnout.serve("socks", "bank.example", nodes=["socks"])
    page = browser.open("settings")
    expect(page.get_by_text("Only programs set to use the proxy are covered")).to_be_visible()

    page.get_by_label("Link or WireGuard file").fill(f"{lab.http.link}#Spare%20one")
    button(page, "Add server").click()
    expect(page.get_by_text("The server Spare-one works")).to_be_visible()
    button(page, "Use Spare-one").click()
    expect(button(page, "Spare-one is in use")).to_be_visible()
    assert client.route(site.v4) == "http"
    upload(page, "office.conf", (lab.folder / lab.wireguard.link).read_text())
    expect(page.get_by_label("Name (optional)")).to_have_value("office")
    button(page, "Add server").click()
    expect(card(page, "VPN servers")).to_contain_text("wireguard", ignore_case=True)
    assert lab.wireguard.secret not in page.content()

    visit(page, "settings/lists")
    upload(card(page, "Add a list"), "ads.txt", "ads.example\ntracker.example\n")
    page.get_by_label("Route for its sites").select_option("block")
    button(page, "Add list").click()
    expect(card(page, "Lists")).to_contain_text("2 entries")
    assert client.route(ads.name) == REFUSED

    visit(page, "settings/profiles")
    with page.expect_download() as download:
        button(page, "Export default").click()
    exported = download.value.path().read_text()
    assert yaml.safe_load(exported)["rules"] == ["bank.example", "list:ads -> block"]
    upload(page, "default.yaml", exported.replace("-> block", "-> direct"))
    page.get_by_label("Import as").fill("travel")
    expect(page.get_by_label("Exported profile")).not_to_have_value("")
    button(page, "Import").click()
    button(page, "Use travel").click()
    expect(button(page, "travel is in use")).to_be_visible()
    assert client.route(ads.name) == "direct"

    visit(page, "settings/protection")
    button(page, "Pause").click()
    answer(page, "Pause")
    expect(page.get_by_text("Paused.", exact=True)).to_be_visible()
    assert client.route(site.v4) == "direct"
    button(page, "Resume").click()
    expect(page.get_by_text("Paused.", exact=True)).to_be_hidden()
    assert client.route(site.v4) == "http"


def test_a_new_subscription_is_fetched_though_a_list_has_its_name(turnout, browser):
    turnout.serve("socks", nodes=["socks"])
    page = browser.open("settings/lists")
    upload(card(page, "Add a list"), "acme.txt", "ads.example\n")
    button(page, "Add list").click()
    expect(card(page, "Lists")).to_contain_text("1 entry")

    visit(page, "settings/nodes")
    page.get_by_label("Link or WireGuard file").fill("http://127.0.0.1:9/nodes")
    page.get_by_label("Name (optional)").fill("acme")
    with page.expect_request("**/v1/downloads") as asked:
        button(page, "Add server").click()
    assert asked.value.post_data_json["names"] == ["subscription:acme"]
    expect(card(page, "Add a server")).to_contain_text("Could not download")


def test_the_page_says_when_the_daemon_or_its_node_is_away(turnout, lab, browser):
    client = turnout.serve("socks", nodes=[("home", lab.socks.link)])
    link = turnout("web", "--print").strip()
    page = browser.open(link=link)
    server, away = page.get_by_role("link", name="VPN server"), page.get_by_text("not answering")
    expect(server).to_contain_text("home")
    assert "ticket" not in page.url

    with turnout.frozen():
        expect(away).to_be_visible()
        expect(server).to_contain_text("home")
    expect(away).to_be_hidden()
    turnout.stop()
    expect(away).to_be_visible()
    turnout.start()
    expect(away).to_be_hidden()

    lab.socks.kill()
    assert client.route(lab.site().v4) == REFUSED
    expect(page.locator(".banner", has_text="The VPN server is down")).to_be_visible()
    button(page, "Notices, 1 new").click()
    page.get_by_role("dialog").get_by_role("link", name="Open servers").click()
    expect(card(page, "VPN servers")).to_contain_text("Down:")

    visit(page, "flows")
    button(page, "Recent").click()
    expect(page.locator(".flow")).to_contain_text("refused")

    latecomer = browser.open(link=link)
    expect(latecomer.get_by_role("alert")).to_contain_text("already used")
    expect(latecomer.locator("h1")).to_have_text("You are signed out")

    turnout("web", "--sign-out")
    expect(page.locator("h1")).to_have_text("You are signed out")


def test_a_network_is_named_and_its_rule_shows_that_it_holds(turnout, lab, browser):
    site = lab.site()
    client = turnout.serve("socks", nodes=["socks"])
    page = browser.open("settings/networks")
    page.get_by_label("Call it").fill("home")
    button(page, "Name this network").click()
    expect(card(page, "Named networks")).to_contain_text("You are here")
    turnout("st", "add", "network:home not private", "--via", "direct")
    visit(page, "rules")
    expect(page.get_by_text("Applies now")).to_be_visible()
    assert client.route(site.v4) == "direct"
