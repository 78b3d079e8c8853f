"""Flows, totals, applications, notices and events, from the real daemon."""

import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.clients import REFUSED, Client, route_of
from tests.lab.machine import need
from tests.lab.plan import LAN_HOST, Port
from tests.waiting import eventually
from turnout.control import routes
from turnout.control.client import ControlClient
from turnout.control.messages import FlowIds, FlowQuery, Logged, Notice, Pulse

OFFLOAD = {"offload": True, "lan": ["lan0"]}
MEGABYTE = 1 << 20


@pytest.fixture
def api(turnout):
    return ControlClient(turnout.state / "control.sock")


def rows(totals):
    return {row.key: row for row in totals}


def next_event(events, kind, wanted=lambda event: True):
    for _, event in zip(range(40), events, strict=False):
        if isinstance(event, kind) and wanted(event):
            return event
    pytest.fail(f"no such {kind.__name__} came")


def states(statuses):
    return {app.id: app.state for app in statuses.apps}


def fetcher(lab, name, *options, seconds=5):
    program = shutil.copy(need("curl"), lab.folder / name)
    return lambda *hosts: lab.host.attempt(
        program, *options, "-s", f"-m{seconds}", *(f"http://{host}/" for host in hosts)
    )


def test_proxied_flows_are_listed_counted_and_closed(turnout, lab, api):
    near, far, banned = lab.site(), lab.site("far.example"), lab.site()
    client = turnout.serve("socks", near.v4, f"{banned.v4} -> block", nodes=["socks"])
    assert (client.bulk(near.v4, MEGABYTE), client.bulk(far.name, MEGABYTE)) == ("direct", "socks")
    assert client.route(banned.v4) == REFUSED
    streams = [client.connect(host) for host in (near.v4, far.name)]
    assert [route_of(each) for each in streams] == ["direct", "socks"]

    assert [(flow.rule_text, flow.reason, flow.app) for flow in api.flows()] == [
        (near.v4, "rule", None),
        (None, "default", None),
    ]
    first, second = api.call(routes.FLOWS, FlowQuery(owners=True))
    assert first.app and first.app == second.app

    totals = api.call(routes.TOTALS)
    upstreams = rows(totals.upstreams)
    assert {key: row.flows for key, row in upstreams.items()} == {
        "direct": 2,
        "socks": 2,
        "block": 1,
    }
    for row in (upstreams["direct"], upstreams["socks"], rows(totals.names)[far.name]):
        assert row.sent == MEGABYTE + 5 and MEGABYTE < row.received < MEGABYTE + 200
    assert [(row.flows, row.sent) for row in totals.apps] == [(2, 2)]

    turnout("st", "move", "2", "1")
    rules = api.rules()
    assert ([row.hits for row in rules.rules], rules.default_hits) == ([1, 2], 2)

    text = api.call(routes.METRICS).body.decode()
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["turnout_sent_bytes_total", "socks"] == MEGABYTE + 5
    assert values["turnout_open_flows", "relay"] == 2
    assert values["turnout_node_up", "socks"] == 1
    assert far.name not in text and near.v4 not in text

    assert turnout("flows", "--close", first.id) == "Closed 1 flow.\n"
    assert [route_of(each) for each in streams] == [REFUSED, "socks"]
    assert "no such flow" in turnout.attempt("flows", "--close", first.id).stderr


def test_kernel_flows_are_counted_to_the_end_and_can_be_closed(turnout, lab, api):
    bypassed, handed, linked = lab.site(), lab.site(), lab.site()
    rules = *bypassed.addresses, "port:7 -> block", *handed.addresses
    lab.host.run(need("nft"), "add table inet t; add chain inet t c; add rule inet t c ct mark 1")
    lab.host.sysctl("net/netfilter/nf_conntrack_tcp_timeout_time_wait", 0)
    turnout.serve("gateway", *rules, nodes=["wireguard"], gateway=OFFLOAD)
    sites = bypassed, handed, linked
    for site in sites:
        Client(lab.host).bulk(site.v4, MEGABYTE)

    def all_counted():
        names = rows(api.call(routes.TOTALS).names)
        return all(site.v4 in names and names[site.v4].received > MEGABYTE for site in sites)

    eventually(all_counted, "the ended flows are counted")
    totals = api.call(routes.TOTALS)
    assert [(row.key, row.flows) for row in totals.upstreams] == [("direct", 2), ("wireguard", 1)]
    assert all(MEGABYTE < row.sent < 1.5 * MEGABYTE for row in totals.names)
    assert [row.hits for row in api.rules().rules] == [1, 0, 0, 1, 0]

    addresses = [address for site in sites for address in site.addresses]
    doomed, kept = (
        [Client(machine).connect(each) for machine in (lab.host, lab.lan) for each in addresses]
        for _ in range(2)
    )
    before = [route_of(each) for each in kept]
    assert [route_of(each) for each in doomed] == before == (["direct"] * 4 + ["wireguard"] * 2) * 2
    flows = api.call(routes.FLOWS, FlowQuery(owners=True))
    assert len(flows) == 24
    for flow in flows:
        assert flow.carrier == "kernel" and flow.sent and flow.received
        assert flow.rule_text == (None if flow.address in linked.addresses else flow.address)
        assert bool(flow.app) != any(address in flow.client for address in LAN_HOST)

    ends = {(each.getsockname()[1], each.getpeername()[0]) for each in doomed}
    ids = [f.id for f in flows if (int(f.client.rpartition(":")[2]), f.address) in ends]
    assert api.call(routes.CLOSE_FLOWS, FlowIds([*ids, 10**9])).closed == 12
    assert {flow.id for flow in api.flows()} == {flow.id for flow in flows} - set(ids)
    assert [route_of(each) for each in doomed] == [REFUSED] * 12
    assert [route_of(each) for each in kept] == before
    assert not lab.wire.to(*linked.addresses)


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_a_watcher_sees_where_short_lived_programs_go(turnout, lab, api, ingress):
    tunnelled, plain, banned = lab.site(), lab.site(), lab.site()
    options = ["-xsocks5://127.0.0.1:1080"] if ingress == "socks" else []
    rules = f"{banned.v4} -> block", tunnelled.v4
    turnout.serve(ingress, *rules, mode="inclusive", nodes=["socks"])
    fetch = {name: fetcher(lab, name, *options) for name in ("safe", "open", "both", "barred")}
    with api.events(log=True) as events:
        assert next_event(events, Pulse).apps.apps == []
        fetch["safe"](tunnelled.v4, LAN_HOST.v4)
        fetch["open"](plain.v4)
        fetch["both"](tunnelled.v4, plain.v4)
        fetch["barred"](banned.v4)
        wanted = {"safe": "vpn", "open": "direct", "both": "mixed", "barred": "blocked"}
        pulse = next_event(events, Pulse, lambda pulse: states(pulse.apps) == wanted)
        assert (pulse.apps.on_vpn, pulse.apps.direct) == (["both", "safe"], ["both", "open"])
        assert next_event(events, Logged).entries[0].kind
        next_event(events, Pulse, lambda pulse: pulse.status.nodes[0].latency_ms)
        with api.events() as later:
            history = next_event(later, Pulse).traffic
    assert sum(each.tunnel_received for each in history) > 0
    assert sum(each.direct_received for each in history) > 0

    turnout("st", "add", "app:open")
    turnout("st", "add", "app:idle")
    fetch["open"](plain.v4)
    statuses = api.call(routes.APP_STATUS)
    assert states(statuses) == wanted | {"open": "vpn", "idle": "inactive"}
    assert [app.id for app in statuses.apps if app.expected == "tunnel"] == ["idle", "open"]
    assert api.call(routes.NOTICES) == []


def test_notices_come_whether_or_not_anyone_watches(turnout, lab, api):
    bank, other = lab.site(), lab.site()
    rules = f"{bank.v4} -> direct", "app:private"
    turnout.serve("gateway", *rules, mode="inclusive", nodes=["socks"], kill_switch="on")
    fetcher(lab, "private", seconds=0.5)(other.v4, *[f"{bank.v4}:{Port.SLOW:d}"] * 2)
    lab.host.run(need("nft"), "flush ruleset")
    lab.socks.kill()
    fetcher(lab, "private")(other.v4)
    eventually(lambda: len(api.call(routes.NOTICES)) == 3, "all three are noticed")
    notices = {notice.kind: notice for notice in api.call(routes.NOTICES)}
    assert {kind: (each.setting, each.subject) for kind, each in notices.items()} == {
        "app_rerouted": ("apps", "private"),
        "firewall_repaired": ("protection", None),
        "node_down": ("nodes", "socks"),
    }
    assert f"{bank.v4} -> direct" in notices["app_rerouted"].message
    assert all(notice.message in turnout("log") for notice in notices.values())

    with api.events() as events:
        lab.socks.revive()
        assert next_event(events, Notice).kind == "node_up"
        assert turnout.stop() == 0
