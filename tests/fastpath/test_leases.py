"""Flows by name and through a node, which the fast path dials as the router has just done."""

import contextlib
import os
import select
import signal
import socket
from random import Random

import pytest

from tests.fastpath.test_fast_path import GREETING, get, on_loop, reply_code, request, use
from tests.proxy.rig import TIMEOUT, read, read_until
from tests.router.rig import see
from tests.waiting import eventually
from turnout.config.model import DnsSettings
from turnout.core import stand_ins
from turnout.core.addresses import as_address, family_of, show_endpoint
from turnout.fastpath import bridge, leases
from turnout.monitoring.flow_log import log_entries
from turnout.relay.sockets import reset


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(leases, "QUICK_DIAL_SECONDS", 60)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 600)


def call(rig, host, port, kind="socks", speaks="socks", early=b""):
    """The client's socket, and whether it was granted."""
    if speaks == "http":
        target = show_endpoint(host, port).encode()
        head = b"CONNECT %b HTTP/1.1\r\nHost: %b\r\nUser-Agent: t\r\n\r\n" % (target, target)
        client = rig.connect(kind, head + early)
        return client, read_until(client).startswith(b"HTTP/1.1 200")
    named = b"\5\1\0\3%c%b%b" % (len(host), host.encode(), port.to_bytes(2))
    asked = request(port, host) if as_address(host) else named
    client = rig.connect(kind, GREETING + asked + early)
    return client, reply_code(client, skip=2) == 0


def is_native(rig, host, kind="socks", speaks="socks"):
    """Carries one exchange to the rig's site, and says whether the fast path dialled for it."""
    client, is_granted = call(rig, host, rig.port, kind, speaks, early=b"ping")
    assert is_granted
    while True:  # a dial that was given up may have reached the site too
        [site, *_] = select.select([rig.site, *rig.silent], [], [], TIMEOUT)[0]
        if site is rig.site:
            rig.silent.append(rig.accept())
            continue
        rig.silent.remove(site)
        with contextlib.suppress(ConnectionError):
            if site.recv(4, socket.MSG_WAITALL) == b"ping":
                break
    site.sendall(b"pong")
    assert read(client, 4) == b"pong"
    [flow] = [flow for flow in rig.flows() if flow.client == client.getsockname()]
    assert (flow.ingress, flow.host) == (speaks, host)
    assert (flow.carrier.sent, flow.carrier.received) == (4, 4)
    return client.getsockname() in rig.dialled


def becomes_native(rig, *how):
    """On a busy machine, the fast path may give up on a dial."""
    eventually(lambda: is_native(rig, *how))


@pytest.mark.parametrize(
    ("host", "rules"), [("a.test", []), ("site.test", ["site.test -> tunnel"])]
)
def test_each_port_repeats_a_name_until_the_rules_change(native, host, rules):
    for how in (("socks", "socks"), ("http", "http"), ("mixed", "socks"), ("mixed", "http")):
        use(native, *rules)
        assert not is_native(native, host, *how)
        becomes_native(native, host, *how)
        use(native, f"{host} -> block")
        assert not call(native, host, native.port, *how)[1]


@pytest.mark.parametrize("host", ["a.test", "site.test"])
def test_an_answer_is_relied_on_only_while_it_holds(native, host):
    """The node is given the second name, but a data connection would come by its address."""
    use(native, "site.test -> tunnel")
    becomes_native(native, host)
    on_loop(native, native.router.judge.changes.answers_went_stale)
    native.resolver.ttl = 0
    assert [is_native(native, host) for _ in range(2)] == [False, False]


def test_a_stand_in_that_was_never_lent_does_not_go_to_the_node(native):
    use(native, "tcp -> tunnel")
    becomes_native(native, "127.0.0.1")
    for network in stand_ins.NETWORKS:
        assert not call(native, str(network[5]), 443)[1]


def test_a_password_holds_for_a_client_that_had_connected_before(native):
    client = native.connect("http")
    native.apply(users={"al": "pw"})
    client.sendall(b"CONNECT a.test:%d HTTP/1.1\r\n\r\n" % native.port)
    assert read_until(client).startswith(b"HTTP/1.1 407")


def test_another_address_is_tried_when_the_leased_one_fails(native):
    first = socket.create_server(("127.0.0.2", native.port))
    native.resolver.hosts = {"a.test": ["127.0.0.2", "127.0.0.1"]}
    use(native)
    with first:
        eventually(
            lambda: call(native, "a.test", native.port) and native.flows() and native.dialled
        )
    assert not is_native(native, "a.test")
    becomes_native(native, "a.test")


def test_any_name_goes_to_a_node_on_a_web_port_unless_hosts_are_fixed(native, monkeypatch):
    monkeypatch.setattr(bridge, "WEB_PORTS", (native.port,))
    for hosts, expected in (({"fixed.test": ("127.0.0.1",)}, False), ({}, True)):

        def is_new_name_native(hosts=hosts):
            use(native, "tcp -> tunnel", dns=DnsSettings(hosts=hosts))
            assert not is_native(native, "127.0.0.1")
            return is_native(native, "site.test")

        eventually(lambda expected=expected: is_new_name_native() == expected)


def test_a_node_that_is_down_or_has_lost_its_child_gets_no_more_flows(native):
    use(native, "site.test -> tunnel")
    becomes_native(native, "site.test")
    dialer = on_loop(native, lambda: native.router.dialer("node"))
    child = dialer._pool[dialer.engine].child_for(dialer.target)
    os.kill(child.pid, signal.SIGKILL)
    eventually(lambda: dialer._pool[dialer.engine].child_for(dialer.target) not in (child, None))
    assert not is_native(native, "site.test")
    becomes_native(native, "site.test")
    on_loop(native, dialer.stop)
    assert not call(native, "site.test", native.port)[1]


HOSTS = ("127.0.0.2", "127.0.0.3", "::1")
NAMES = ("a.test", "www.a.test", "b.test", "ads.test")


def some_rules(random, ports):
    conditions = [
        *(*HOSTS, *NAMES, "127.0.0.2/31", "full:a.test", "keyword:ww", "regexp:^ads"),
        *(f"port:{port}" for port in ports),
        *("tcp", "udp", "from:127.0.0.1", "from:192.0.2.1", "app:absent"),
        *("protocol:http", "protocol:ssh", "source-port:1-1023", "source-port:1024-65535"),
    ]
    for _ in range(random.randint(0, 5)):
        first, second = random.sample(conditions, 2)
        condition = random.choice([first, first, f"not {first}", f"{first} not {second}"])
        yield f"{condition} -> {random.choice(['direct', 'tunnel', 'tunnel', 'block'])}"


def decision_for(rig, *asked):
    """What the log says of a flow, and whether the fast path dialled for it."""
    seen = max(
        (entry.id for entry in on_loop(rig, lambda: log_entries(rig.router.table, 0, 1))), default=0
    )
    rig.dialled.clear()
    client, _ = call(rig, *asked)
    address = client.getsockname()

    def logged():
        entries = on_loop(rig, lambda: log_entries(rig.router.table, seen, 100))
        return [each.flow for each in entries if each.flow.client == show_endpoint(*address)]

    eventually(logged)
    flow = logged()[0]
    reset(client)
    decision = flow.action, flow.rule, flow.reason, flow.name, flow.address, flow.ingress
    return decision, address in rig.dialled


def test_the_judge_agrees_with_every_native_decision(native, monkeypatch):
    random, compared, handed_over = Random(1), [], 0
    sites = [socket.create_server((host, 0), family=family_of(host), backlog=512) for host in HOSTS]
    targets = [native.keep(site).getsockname()[:2] for site in sites]
    ports = [port for _, port in targets]
    monkeypatch.setattr(bridge, "WEB_PORTS", ports[:2])
    native.resolver.hosts = dict(zip(NAMES, (*HOSTS, HOSTS[0]), strict=True))
    targets += zip(NAMES, (*ports, ports[0]), strict=True)
    for _ in range(70):
        rules = list(some_rules(random, ports))
        settings = {
            "mode": random.choice(["inclusive", "exclusive"]),
            "sniff": random.sample(ports, random.randint(0, 3)),
            "paused": random.random() < 0.1,
            "chosen_kill_switch": random.choices(["off", "lockdown"], [9, 1])[0],
        }
        use(native, *rules, **settings)
        if random.random() < 0.05:
            on_loop(native, lambda: see(native.router.judge, random.choice(NAMES), HOSTS[0]))
        # Each is asked twice, among others, so that a lease has the chance to be misused.
        asked = [
            (*target, "mixed", random.choice(["socks", "http"]), first_bytes)
            for target in random.choices(targets, k=4)
            for first_bytes in [random.choice([b"\0 none", *(get(n.encode()) for n in NAMES)])]
        ]
        decisions = [(each, *decision_for(native, *each)) for each in asked * 2][4:]
        on_loop(native, lambda: native.router.see_every_flow("test", True))
        for each, decision, is_repeated in decisions:
            handed_over += not is_repeated
            if is_repeated:
                assert decision_for(native, *each) == (decision, False), (rules, settings, each)
                compared.append((decision[0] == "direct", each[0] in NAMES))
        on_loop(native, lambda: native.router.see_every_flow("test", False))
    assert handed_over > 40
    assert min(compared.count((direct, named)) for direct in (0, 1) for named in (0, 1)) > 5
