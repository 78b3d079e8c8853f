"""What the screens say, held against where the traffic goes."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.lab.clients import REFUSED, route_of
from tests.ui.web.browser import DESKTOP, PHONE, button, card, visit
from tests.waiting import eventually

CHECKS_MS = 90_000  # three checks must time out before a server counts as down


def shows(page, desktop, program, site, route, label):
    """Uses the app until the dashboard says `label`, since only recent traffic counts."""
    row = page.locator("li.status", has_text=re.compile("Chat|Twin")).locator(".badge")

    def agrees():
        return desktop.route(program, site.v4) == route and row.all_inner_texts() == [label]

    eventually(agrees, f"its traffic goes {route} and it shows as {label}")


def test_an_app_shows_the_route_that_its_traffic_takes(turnout, lab, desktop, browser):
    chat, game = desktop.install("chat", "Chat"), desktop.install("game", "Arcade")
    launchers = desktop.share / "applications"
    twin = (launchers / "chat.desktop").read_text().replace("Name=Chat", "Name=Twin")
    (launchers / "twin.desktop").write_text(twin)
    site, other = lab.site(), lab.site()
    client = turnout.serve("gateway", "app:chat -> tunnel", mode="inclusive", nodes=["socks"])
    page = browser.open("dashboard")
    covered = page.locator(".tile", has_text="Uses the VPN").locator("strong")
    shows(page, desktop, chat, site, "socks", "VPN")
    expect(page.get_by_text("Protected. Every program")).to_be_visible()
    expect(covered).to_have_text("Your picks")

    turnout("pause", "1h")
    expect(covered).to_have_text("Nothing")
    expect(card(page, "Apps via VPN").locator("li")).to_have_count(0)
    shows(page, desktop, chat, site, "direct", "Direct")
    assert "Turnout is paused" in turnout("explain", site.v4, "--app", "Chat")
    turnout("resume")
    shows(page, desktop, chat, site, "socks", "VPN")

    page.set_viewport_size(PHONE)
    lab.socks.kill()
    expect(covered).to_have_text("Nothing")
    expect(card(page, "Apps via VPN").locator("li")).to_have_count(0)
    shows(page, desktop, chat, site, REFUSED, "Blocked")
    lab.socks.revive()
    expect(page.get_by_text("Protected. Every program")).to_be_visible()
    shows(page, desktop, chat, site, "socks", "VPN")

    with client.connect(other.v4) as connection:
        assert route_of(connection) == "direct"
        turnout("st", "add", other.v4, "--via", "tunnel")
    visit(page, "flows")
    button(page, "Recent").click()
    ended = page.locator(".flow", has_text=other.v4).locator(".route")
    expect(ended).to_have_text(["DirectNo rule matched"])

    page.set_viewport_size(DESKTOP)
    turnout("kill-switch", "lockdown", "--revert-after", "1h")
    visit(page, "apps")
    assert [desktop.route(app, site.v4) for app in (chat, game)] == ["socks", REFUSED]
    for name, label in [("Chat", "VPN"), ("Twin", "VPN"), ("Arcade", "Blocked: lockdown")]:
        row = page.locator(".row.app", has=page.get_by_label(name, exact=True))
        expect(row.locator(".badge")).to_have_text(label)


@pytest.mark.timeout(300)
def test_a_server_is_up_only_while_data_comes_back(turnout, lab, desktop, browser):
    chat, site = desktop.install("chat", "Chat"), lab.site()
    stranger = lab.xray.link.replace(lab.xray.secret, "00000000-0000-4000-8000-000000000000")
    turnout.serve("gateway", nodes=[("stranger", stranger), "socks"])
    page = browser.open("dashboard", viewport=PHONE)
    server = page.locator(".tile", has_text="VPN server").first
    assert desktop.route(chat, site.v4) == REFUSED
    assert turnout.status()["nodes"][0]["health"] != "up"
    expect(server).to_contain_text("may reject the account", timeout=CHECKS_MS)
    shows(page, desktop, chat, site, REFUSED, "Blocked")

    turnout("node", "use", "socks")
    shows(page, desktop, chat, site, "socks", "VPN")
    lab.socks.process.send_signal(signal.SIGSTOP)
    try:
        expect(server).to_contain_text("Down:", timeout=CHECKS_MS)
        expect(card(page, "Apps via VPN").locator("li")).to_have_count(0)
    finally:
        lab.socks.process.send_signal(signal.SIGCONT)
    expect(page.get_by_text("Protected. Every program")).to_be_visible()
    assert desktop.route(chat, site.v4) == "socks"
