"""Groups and subscriptions on the screen, compared with where traffic goes."""

import time

import yaml
from playwright.sync_api import expect

from tests.lab.clients import REFUSED
from tests.lab.panel import serve_panel
from tests.ui.web.browser import DESKTOP, PHONE, answer, button, card, visit
from tests.ui.web.test_layout import MAX_ELEMENTS, check_fit
from turnout.control.client import ControlClient
from turnout.control.messages import Pulse

GIB = 1 << 30


def test_500_nodes_in_40_groups(turnout, lab, browser):
    film = lab.site("films.example")
    links = [f"{lab.socks.link}#🇯🇵 R{n % 38:02} Tokyo {n}" for n in range(499)]
    headers = {
        "Subscription-Userinfo": f"download={95 * GIB}; total={100 * GIB};"
        f" expire={int(time.time()) + 90 * 86_400}",
        "Announce": "<b>New</b> servers",
    }
    url = serve_panel(lab, "\n".join([*links, f"{lab.http.link}#Dallas"]), headers)
    client = turnout.serve("socks", nodes=[("home", lab.http.link)])
    page = browser.open("settings/nodes")
    page.get_by_label("Link or WireGuard file").fill(url)
    page.get_by_label("Name (optional)").fill("acme")
    button(page, "Add server").click()
    expect(card(page, "Group acme")).to_contain_text("500 members")
    expect(card(page, "Group acme")).to_contain_text("95 GiB of 100 GiB used")
    assert page.locator(".toast", has_text="quota left").count() <= 1
    expect(card(page, "Group acme")).to_contain_text("<b>New</b> servers")

    config = yaml.safe_load(turnout.config.read_text())
    config["groups"] = {
        "video": {
            "nodes": ["r00", "home", "direct", "block"],
            "pick": "manual",
            "title": "🎬 Films",
        },
        **{f"r{n:02}": {"nodes": ["acme"], "match": f"R{n:02}"} for n in range(38)},
        "empty": {"nodes": ["acme"], "match": "nowhere"},
    }
    config["split_tunnel"]["rules"] = [f"{film.name} -> video", *[f"w.{film.name}"] * 30]
    turnout.config.write_text(yaml.safe_dump(config, sort_keys=False))
    turnout("reload")
    video = card(page, "Group video")
    for member, route in (
        ("home", "http"),
        ("r00", "socks"),
        ("block", REFUSED),
        ("direct", "direct"),
    ):
        tile = video.locator(f".member[title^={member}]")
        tile.click()
        expect(tile).to_have_attribute("aria-pressed", "true")
        assert client.route(film.name) == route
    expect(video.locator(".opener")).to_contain_text("Goes direct, with no VPN")
    assert "goes direct, with no VPN" in turnout("node", "list", "--search", "films")
    status = turnout.attempt("status")
    assert len((status.stdout + status.stderr).splitlines()) < 25
    assert "501 nodes" in status.stdout and "status --all" in status.stderr
    assert "5 GiB of its 100 GiB" in status.stderr
    with ControlClient(turnout.state / "control.sock").events(changes=True) as events:
        pulses = (event for event in events if isinstance(event, Pulse))
        assert len(next(pulses).status.nodes) == 542
        assert any(len(next(pulses).status.nodes) < 100 for _ in range(20))

    card(page, "Group r01").locator(".opener").click()
    button(page, "Test r01").click()
    expect(page.get_by_text("14 of 14 servers answered")).to_be_visible()
    expect(card(page, "Group r01").locator(".member small.check")).to_have_count(14)
    assert page.locator("*").count() < MAX_ELEMENTS
    page.set_viewport_size(PHONE)
    check_fit(page)
    visit(page, "rules")
    expect(page.locator(".rule").first).to_contain_text("Direct: video")

    visit(page, "settings/nodes")
    button(page, "New group").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Name", exact=True).fill("texas")
    dialog.get_by_label("Add a member").select_option("acme")
    dialog.get_by_label("Keep names that match").fill("Dallas")
    check_fit(page)
    answer(page, "Save group")
    page.set_viewport_size(DESKTOP)
    button(page, "Edit video").click()
    dialog.get_by_label("Add a member").select_option("texas")
    answer(page, "Save group")
    video.locator(".member[title^=texas]").click()
    expect(video.locator(".opener")).to_contain_text("using texas")
    assert client.route(film.name) == "http"

    page.get_by_role("searchbox").fill("dallas")
    expect(card(page, "VPN servers").locator(".row")).to_have_count(1)
    expect(card(page, "Groups").locator(".node-group")).to_have_count(2)

    page.get_by_label("Link or WireGuard file").fill(f"{lab.socks.link}#landing")
    page.get_by_label("Reach it through").select_option("home")
    button(page, "Add server").click()
    expect(page.get_by_label("Link or WireGuard file")).to_have_value("")
    assert yaml.safe_load(turnout.config.read_text())["nodes"]["landing"]["via"] == "home"
