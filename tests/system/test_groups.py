"""Groups and subscriptions, with real nodes that die."""

import base64
import json
import os
import signal
import sys
from contextlib import suppress

import pytest

from tests.lab import plan
from tests.lab.clients import REFUSED, SocksClient, route_of
from tests.waiting import eventually

WEB_PORT = 8099


def node_status(turnout, name):
    return next(node for node in turnout.status()["nodes"] if node["name"] == name)


def test_failover_leaves_a_silent_member_returns_to_it_and_never_goes_direct(turnout, lab):
    site = lab.site("grouped.example")
    groups = {"auto": {"nodes": ["socks", "wireguard"], "pick": "failover", "every": "1s"}}
    client = turnout.serve(
        "gateway",
        nodes=["socks", "wireguard"],
        groups=groups,
        selected="auto",
        gateway={"offload": True},
    )
    assert client.route(site.name) == "socks"
    assert node_status(turnout, "auto")["latency_ms"] > 0

    lab.socks.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: node_status(turnout, "auto")["member"] == "wireguard", "a failover")
        client.resolve(site.name)
        in_kernel = client.connect(site.v4)
        assert route_of(in_kernel) == "wireguard"
        explained = json.loads(turnout("explain", site.name, "--json"))
        assert explained["node"] == "wireguard"
        assert "through wireguard" in explained["resolver"]
    finally:
        lab.socks.process.send_signal(signal.SIGCONT)
    eventually(lambda: node_status(turnout, "auto")["member"] == "socks", "a return")
    relayed = client.connect(site.v4)
    turnout("node", "group", "lone", "socks")
    turnout("reload")
    assert [route_of(in_kernel), route_of(relayed)] == ["wireguard", "socks"]

    lab.socks.kill()
    assert client.route(site.v4) == "wireguard"
    turnout("node", "use", "lone")
    assert client.route(site.v4) == REFUSED
    assert not node_status(turnout, "lone")["up"]
    assert not lab.wire.to(*site.addresses)


def test_nodes_are_tested_without_a_daemon(turnout, lab):
    dead = ("dead", f"socks5://{plan.NODES['socks'].v4}:9")
    turnout.configure(nodes=["xray", "http", dead])
    site = lab.site("probed.example")
    for url in ((), ("--url", f"http://{site.name}/")):
        results = json.loads(turnout("node", "test", "--json", *url))
        assert {r["name"]: r["ok"] for r in results} == {"xray": True, "http": True, "dead": False}
    assert turnout.attempt("node", "test", "dead").returncode == 1
    assert turnout.attempt("node", "test", "nobody").returncode == 2


@pytest.fixture
def publish(lab):
    (folder := lab.folder / "provider").mkdir()
    log = lab.folder / "provider.log"
    argv = "-um", "http.server", "-b", "127.0.0.1", "-d", folder, str(WEB_PORT)
    lab.host.spawn(sys.executable, *argv, log=log, ready=lambda: "Serving" in log.read_text())
    versions = iter(range(1, 100))

    def publish(*lines):
        (path := folder / "token123").write_bytes(base64.b64encode("\n".join(lines).encode()))
        os.utime(path, (moment := 1e9 + next(versions), moment))

    return publish


def test_a_subscription_keeps_its_selection_and_refuses_a_lost_member(turnout, lab, publish):
    site, socks, http = lab.site(), lab.socks.link, lab.http.link
    publish(f"{socks}#One", f"{http}#Two", "nonsense://x")
    turnout.configure(nodes=[])
    added = turnout.attempt("node", "add", "acme", f"http://127.0.0.1:{WEB_PORT}/token123")
    assert "has 2 nodes" in added.stdout
    assert "skipped 1 entry" in added.stderr
    turnout.start()
    client = SocksClient(lab.host)
    assert client.route(site.v4) in ("socks", "http")
    turnout("node", "use", "acme.two")
    connection = client.connect(site.v4)

    publish(f"{http}#Renamed", f"{socks}#One")
    turnout("node", "update")
    assert route_of(connection) == client.route(site.v4) == "http"
    publish("<html>Log in</html>")
    failed = turnout.attempt("node", "update")
    assert (failed.returncode, "HTML" in failed.stderr) == (1, True)
    assert client.route(site.v4) == "http"

    publish(f"{socks}#One")
    turnout("list", "update")
    assert client.route(site.v4) == REFUSED
    assert any("no node acme.two" in warning for warning in turnout.status()["warnings"])
    shown = turnout.output + turnout("log") + json.dumps(turnout.status()) + failed.stderr
    assert "token123" not in shown
    assert lab.socks.secret not in shown
    turnout("node", "remove", "acme")
    assert turnout.status()["nodes"] == []


def test_a_big_subscription_is_fetched_at_the_start_and_finds_its_live_node(turnout, lab, publish):
    address = plan.NODES["xray"].v4
    dead = [f"trojan://x@{address}:{port}#dead" for port in range(20_000, 20_040)]
    publish(*dead, f"{lab.xray.link}#live")
    subscriptions = {"acme": f"http://127.0.0.1:{WEB_PORT}/token123"}
    client = turnout.serve("socks", nodes=[], subscriptions=subscriptions)
    eventually(lambda: node_status(turnout, "acme")["member"] == "acme.live", "the live node")
    assert client.route(lab.site().v4) == "xray"


def test_a_manual_choice_moves_flows_and_names_and_obeys_lockdown(turnout, lab):
    groups = {
        "work": {"nodes": ["wireguard"], "pick": "failover"},
        "video": {"nodes": ["direct", "work", "socks", "block"], "pick": "manual"},
    }
    client = turnout.serve("gateway", nodes=["socks", "wireguard"], groups=groups, selected="video")
    site, before = lab.site(), None
    for choice, route in ("direct", "direct"), ("work", "wireguard"), ("socks", "socks"):
        turnout("node", "use", choice, "--in", "video")
        if before is not None:
            with suppress(ConnectionError):
                assert before.recv(1) == b""
        named = lab.site(f"{choice}.example")
        assert client.route(named.name) == client.datagrams().route(site.v4) == route
        assert lab.dns.routes(named.name) == {route}
        assert bool(lab.wire.to(*named.addresses)) == (route == "direct")
        before = client.connect(site.v4)
        assert route_of(before) == route
    status = node_status(turnout, "video")
    assert (status["member"], status["members"]) == ("socks", groups["video"]["nodes"])

    turnout("node", "use", "block", "--in", "video")
    explained = json.loads(turnout("explain", site.v4, "--json"))
    assert explained["action"] == "block" and "Group video is set to block." in explained["notes"]
    assert client.route(site.v4) == REFUSED
    turnout("kill-switch", "lockdown")
    turnout("node", "use", "direct", "--in", "video")
    locked = lab.site("locked.example")
    assert client.route(locked.v4) == REFUSED and not lab.wire.to(locked.v4)


def test_the_guard_forgets_a_direct_choice_that_was_taken_back(turnout, lab):
    groups = {"video": {"nodes": ["direct", "socks"], "pick": "manual"}}
    client = turnout.serve(
        "gateway", nodes=["socks"], groups=groups, selected="video", gateway={"offload": True}
    )
    site, other = lab.site("video.example"), lab.site()
    assert client.route(site.name) == "direct" and lab.wire.to(*site.addresses)
    old = client.datagrams()
    assert old.route(site.v4) == "direct"
    turnout("node", "use", "socks", "--in", "video")
    turnout.kill()
    for sender, address in (old, site.v4), *((client.datagrams(), s.v4) for s in (site, other)):
        with suppress(OSError):
            sender.send(address, b"after the crash")
    assert not lab.wire.shows("after the crash")
