"""Nodes behind other nodes, with real servers and a watch on the wire."""

import json
from contextlib import suppress

from tests.lab import plan
from tests.lab.clients import REFUSED, route_of
from tests.system.test_groups import WEB_PORT, publish  # noqa: F401
from tests.system.test_interface_nodes import start_client
from tests.waiting import eventually


def behind(front, link):
    return {"link": link, "via": front}


def problem_of(turnout, name):
    return next(node["problem"] for node in turnout.status()["nodes"] if node["name"] == name)


def by_name(lab, node, name):
    """The node's link, with a name for its server."""
    lab.dns.set(name, "A", node.address)
    return node.link.replace(node.address, name)


def test_only_the_first_server_of_a_chain_is_on_the_wire(turnout, lab):
    sites = {kind: lab.site() for kind in ("xray", "socks", "http")}
    nodes = [
        "wireguard",
        ("xray", behind("wireguard", by_name(lab, lab.xray, "landing.example"))),
        ("socks", behind("wireguard", lab.socks.link)),
        ("http", behind("socks", lab.http.link)),
    ]
    rules = [f"{site.v4} -> {kind}" for kind, site in sites.items()]
    client = turnout.serve("gateway", *rules, nodes=nodes, gateway={"offload": True})
    for kind, site in sites.items():
        assert client.route(site.v4) == kind
    for kind in ("xray", "socks"):
        assert client.datagrams().route(sites[kind].v4) == kind
    assert all(each["ok"] for each in json.loads(turnout("node", "test", "--json")))
    assert "via wireguard" in turnout.explain(sites["xray"].v4)[0]["upstream"]
    turnout.stop()
    assert json.loads(turnout("node", "test", "--json", "http"))[0]["ok"]

    assert lab.wire.to(plan.NODES["wireguard"].v4)
    assert not lab.wire.to(*(plan.NODES[kind].v4 for kind in sites))
    assert not lab.wire.shows("landing")


def test_a_chain_follows_its_group_and_is_refused_when_the_front_cannot_carry_it(turnout, lab):
    site = lab.site()
    nodes = [("inner", behind("fronts", lab.wireguard.link)), "socks", "http"]
    groups = {"fronts": {"nodes": ["socks", "http"], "pick": "failover"}}
    client = turnout.serve("socks", nodes=nodes, groups=groups)
    assert client.route(site.v4) == client.datagrams().route(site.v4) == "wireguard"

    lab.socks.kill()
    eventually(lambda: "has no UDP" in (problem_of(turnout, "inner") or ""), "the reason")
    assert client.route(site.v4) == REFUSED
    assert not lab.wire.to(plan.NODES["wireguard"].v4, *site.addresses)


def test_a_changed_front_ends_the_flows_behind_it(turnout, lab):
    site = lab.site()
    inner = ("inner", behind("front", lab.xray.link))
    client = turnout.serve("socks", nodes=[inner, ("front", lab.socks.link)])
    old = client.connect(site.v4)
    assert route_of(old) == "xray"

    turnout.configure(nodes=[inner, ("front", lab.http.link)])
    turnout("reload")
    lab.socks.kill()
    assert client.route(site.v4) == client.datagrams().route(site.v4) == "xray"
    assert route_of(old) == REFUSED

    lab.http.kill()
    eventually(lambda: client.route(site.v4) == REFUSED and problem_of(turnout, "inner"))
    assert "reached through front: node front is down" in problem_of(turnout, "inner")
    assert not lab.wire.to(plan.NODES["xray"].v4, *site.addresses)


def test_another_programs_link_is_a_front(turnout, lab):
    site, link = lab.site(), f"c-{lab.tag}"
    process = start_client(lab, link)
    inner = behind("corp", by_name(lab, lab.socks, "landing.example"))
    client = turnout.serve("gateway", nodes=[("inner", inner), ("corp", f"interface:{link}")])
    assert client.route(site.v4) == client.datagrams().route(site.v4) == "socks"

    process.kill()
    eventually(lambda: "there is no link" in (problem_of(turnout, "inner") or ""), "the reason")
    assert client.route(site.v4) == REFUSED
    assert not lab.wire.to(plan.NODES["socks"].v4, *site.addresses)
    assert not lab.wire.shows("landing")


def test_a_manual_choice_moves_the_chain(turnout, lab):
    site = lab.site()
    nodes = [("inner", behind("fronts", lab.socks.link)), "wireguard", "http"]
    group = {"nodes": ["wireguard", "http"], "pick": "manual"}
    client = turnout.serve("socks", nodes=nodes, groups={"fronts": group})
    old = client.connect(site.v4)
    assert route_of(old) == client.datagrams().route(site.v4) == "socks"

    turnout.configure(nodes=nodes, groups={"fronts": group | {"selected": "http"}})
    turnout("reload")
    lab.wireguard.kill()
    assert client.route(site.v4) == "socks"
    assert route_of(old) == REFUSED
    assert not lab.wire.to(plan.NODES["socks"].v4, *site.addresses)


def test_the_first_flow_after_a_front_dies_takes_the_next(turnout, lab):
    site = lab.site()
    nodes = [("inner", behind("fronts", lab.xray.link)), "socks", "http"]
    groups = {"fronts": {"nodes": ["socks", "http"], "pick": "failover"}}
    client = turnout.serve("socks", nodes=nodes, groups=groups)
    assert client.route(site.v4) == "xray"
    lab.socks.kill()
    assert client.route(site.v4) == "xray"
    assert not lab.wire.to(plan.NODES["xray"].v4, *site.addresses)


def test_a_front_that_is_set_to_direct_or_block_under_lockdown(turnout, lab):
    site, server = lab.site(), plan.NODES["socks"].v4
    nodes = [("inner", behind("fronts", lab.socks.link)), "xray"]
    groups = {
        "spread": {"nodes": ["xray"], "pick": "balance"},
        "fronts": {"nodes": ["spread", "direct", "block"], "pick": "manual"},
    }
    client = turnout.serve("gateway", nodes=nodes, groups=groups)
    turnout("kill-switch", "lockdown")
    assert client.route(site.v4) == client.datagrams().route(site.v4) == "socks"
    turnout("node", "use", "block", "--in", "fronts")
    assert "it is set to block" in problem_of(turnout, "inner")
    assert client.route(site.v4) == REFUSED
    assert not lab.wire.to(server)

    turnout("node", "use", "direct", "--in", "fronts")
    old = client.connect(site.v4)
    assert route_of(old) == "socks" and lab.wire.to(server)
    turnout("node", "use", "spread", "--in", "fronts")
    eventually(lambda: problem_of(turnout, "inner") is None, "the chain is up")
    assert client.datagrams().route(site.v4) == "socks"
    with suppress(ConnectionError):
        assert old.recv(1) == b""
    assert not lab.wire.to(*site.addresses)


def test_a_node_that_leaves_the_front_group_takes_only_its_own_flows_along(turnout, lab, publish):  # noqa: F811
    site, one, two = lab.site(), f"{lab.socks.link}#JP 1", f"{lab.http.link}#JP 2"
    publish(one, two)
    client = turnout.serve(
        "socks",
        nodes=[("inner", behind("japan", lab.xray.link))],
        subscriptions={"acme": f"http://127.0.0.1:{WEB_PORT}/token123"},
        groups={"japan": {"nodes": ["acme"], "match": "JP", "pick": "failover"}},
        selected="inner",
    )
    eventually(lambda: client.route(site.v4) == "xray", "the subscription")
    old = client.connect(site.v4)
    assert route_of(old) == "xray"
    publish(one)
    turnout("node", "update")
    assert route_of(old) == "xray"
    publish(one.replace("JP", "US"), two)
    turnout("node", "update")
    assert route_of(old) == REFUSED
    assert client.route(site.v4) == "xray"
    assert not lab.wire.to(plan.NODES["xray"].v4, *site.addresses)
