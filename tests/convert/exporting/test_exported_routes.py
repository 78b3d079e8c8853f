"""Nested and manual groups, chains, links and DNS settings, on the real engines."""

import json
import sys
from pathlib import Path

import pytest

from tests.convert.exporting.test_differential import ENGINES, page_route, start
from tests.lab.clients import REFUSED, SocksClient
from tests.lab.plan import COVER_SITE, NODES
from tests.system.test_chains import behind, by_name


def run(lab, turnout, engine):
    start(lab, turnout, engine, ready=lambda: len(lab.host.listeners()) == 3)
    return SocksClient(lab.host)


@pytest.mark.parametrize("engine", ENGINES)
def test_groups_and_chains_keep_their_routes(lab, turnout, engine):
    sites = {name: lab.site() for name in ("choice", "home", "empty", "landing")}
    listed, near = lab.site("listed.example"), lab.site("near.listed.example")
    (lab.folder / "names.txt").write_text("||listed.example^\n")
    url = f"http://{COVER_SITE}/"
    turnout.configure(
        f"{near.name} -> direct",
        *(f"{site.v4} -> {name}" for name, site in sites.items()),
        "source-port:1-9 -> block",
        nodes=["wireguard", ("landing", behind("outer", by_name(lab, lab.socks, "inner.example")))],
        groups={
            "auto": {"nodes": ["wireguard"], "url": url, "tolerance": "80ms"},
            "outer": {"nodes": ["empty", "auto"], "url": url},
            "empty": {"nodes": ["wireguard"], "match": "nothing"},
            "choice": {"nodes": ["direct", "outer"], "pick": "manual", "selected": "outer"},
            "home": {"nodes": ["direct", "outer"], "pick": "manual"},
        },
        lists={"names": "names.txt"},
        dns={"ipv6": False, "names": {"list:names": "198.51.100.77"}},
    )
    client = run(lab, turnout, engine)
    found = {name: client.route(site.v4) for name, site in sites.items()}
    assert found == {"choice": "wireguard", "home": "direct", "empty": REFUSED, "landing": "socks"}
    assert lab.dns.routes("inner.example") == {"wireguard"}
    assert lab.wire.to(NODES["wireguard"].v4) and not lab.wire.to(NODES["socks"].v4)
    assert client.resolve(listed.name) == [listed.v4]
    assert client.resolve(listed.name, "AAAA") == []
    assert lab.dns.resolvers(listed.name) == {"198.51.100.77"}
    assert lab.dns.routes(listed.name) == {"wireguard"}
    assert client.route(near.name) == "direct"
    assert lab.dns.resolvers(near.name) == {"198.51.100.77"}


def test_sing_box_has_fixed_answers_protocols_and_links(lab, turnout):
    site, web, linked, lost = lab.site(), lab.site("web.example"), lab.site(), lab.site()
    by_app = lab.site()
    turnout.configure(
        f"process:(?i){Path(sys.executable).resolve().name.upper()} {by_app.v4} -> direct",
        "ads.fixed.example -> block",
        f"{web.v4} protocol:http -> direct",
        f"{linked.v4} -> here",
        f"{lost.v4} -> gone",
        nodes=["socks", ("here", "interface:eth0"), ("gone", "interface:tun9")],
        dns={"hosts": {"*.fixed.example": site.v4, "own.fixed.example": web.v4}},
    )
    client = run(lab, turnout, "sing-box")
    answers = [client.resolve(f"{label}.fixed.example") for label in ("a", "own", "ads")]
    assert answers == [[site.v4], [web.v4], []]
    assert client.route("a.fixed.example") == "socks"
    assert client.route("ads.fixed.example") == REFUSED
    assert not lab.dns.routes("a.fixed.example")
    for host in (web.v4, web.name):
        assert (page_route(client, host), client.route(host)) == ("direct", "socks")
    assert (client.route(linked.v4), client.route(lost.v4)) == ("direct", REFUSED)
    assert client.route(by_app.v4) == "direct"
    assert "Xray would go direct while tun9 is gone" in turnout.attempt("export", "xray").stderr


def test_a_selector_leaves_out_what_sing_box_lacks(turnout):
    nodes = [(name, "socks5://192.0.2.1:1080") for name in "ab"]
    groups = {
        "spread": {"nodes": ["a", "b"], "pick": "balance"},
        "choice": {"nodes": ["a", "b", "spread"], "pick": "manual", "selected": "b"},
    }
    turnout.configure("process:(?i)Curl", nodes=nodes, groups=groups, selected="choice")
    done = turnout.attempt("export", "sing-box")
    selector = {"type": "selector", "tag": "choice", "outbounds": ["b", "a"], "default": "b"}
    assert selector in json.loads(done.stdout)["outbounds"]
    assert "without spread" in done.stderr and json.dumps(r"(?i)(^|[/\\])Curl$") in done.stdout
    turnout.configure(nodes=nodes, groups=groups, selected="spread")
    for engine in ENGINES:
        assert "keeps each site on one node" in turnout.attempt("export", engine).stderr
