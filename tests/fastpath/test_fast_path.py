"""Direct flows by address: the fast path must carry them as the router does without it."""

import socket
from dataclasses import replace

import pytest

from tests.hellos import client_hello
from tests.proxy.rig import read, read_all
from tests.router.rig import see
from tests.routing import snapshot_of
from tests.waiting import eventually
from turnout.config.model import GatewaySettings
from turnout.core.addresses import family_of, pack
from turnout.monitoring.flow_log import describe, log_entries
from turnout.router import streams

GREETING = b"\x05\x01\x00"


def request(port, host="127.0.0.1"):
    packed = pack(host)
    return b"\x05\x01\x00" + bytes([1 if len(packed) == 4 else 4]) + packed + port.to_bytes(2)


def call(rig, port=None, host="127.0.0.1", early=b""):
    """The client's socket, and the code of the reply."""
    client = rig.connect("socks", GREETING + request(port or rig.port, host) + early)
    return client, reply_code(client, skip=2)


def reply_code(client, skip=0):
    _, code, _, kind = read(client, skip + 4)[skip:]
    read(client, 6 if kind == 1 else 18)
    return code


def on_loop(rig, work):
    async def job():
        return work()

    return rig.run(job())


def use(rig, *rules, sniff=(), paused=False, **settings):
    gateway = GatewaySettings(sniff=frozenset(sniff))
    config = rig.router.snapshot.config
    settings |= {"gateway": gateway, "nodes": config.nodes, "selected": config.selected}
    snapshot = replace(snapshot_of(rules, **settings), paused=paused)
    on_loop(rig, lambda: rig.router.judge.use(snapshot))
    return rig.run(rig.router.judge_again())


def messages(rig):
    return [entry.message for entry in on_loop(rig, lambda: log_entries(rig.router.table, 0, 100))]


def get(name):
    return b"GET / HTTP/1.1\r\nHost: " + name + b"\r\n\r\n"


def test_a_flow_is_listed_logged_counted_and_forgotten(rig):
    use(rig, "blocked.test -> block", f"port:{rig.port} -> direct")
    decided = []
    on_loop(rig, lambda: rig.router.table.watch_decisions(decided.append))
    client, code = call(rig, early=b"early")
    site = rig.accept()
    site.sendall(b"hi")
    assert (code, read(site, 5), read(client, 2)) == (0, b"early", b"hi")
    [flow] = rig.flows()
    shown = describe(flow)
    assert (shown.ingress, shown.rule, shown.sent, shown.received) == ("socks", 2, 5, 2)
    assert (flow.client, flow.listener) == (client.getsockname(), client.getpeername())
    assert messages(rig) == [f"tcp 127.0.0.1:{rig.port} -> direct (rule 2)"]
    client.close()
    site.close()
    eventually(lambda: not rig.flows())
    counts = on_loop(rig, rig.router.table.counts)
    assert (counts.total, counts.nameless, decided) == (1, 1, [flow])


@pytest.mark.parametrize("rig", ["fastest"], indirect=True)
def test_direct_flows_go_on_while_the_loop_is_busy(rig):
    use(rig, "blocked.test -> block", sniff=[rig.port])

    def while_blocking_the_loop():
        for _ in range(20):
            client, _ = call(rig, early=get(b"a.test"))
            client.close()
            with rig.accept() as site:
                assert read_all(site) == get(b"a.test")

    on_loop(rig, while_blocking_the_loop)
    assert messages(rig) == [f"tcp a.test:{rig.port} -> direct (private)"] * 20
    eventually(lambda: not rig.flows())


def test_the_reply_names_the_address_dialled_from(rig):
    site = rig.keep(socket.create_server(("::1", 0), family=family_of("::1")))
    client = rig.connect("socks", GREETING + request(site.getsockname()[1], "::1"))
    port = rig.keep(site.accept()[0]).getpeername()[1]
    assert read(client, 24) == b"\x05\x00\x05\x00\x00\x04" + pack("::1") + port.to_bytes(2)


def test_refusals_are_honest_and_logged_once(rig):
    closed, own = rig.closed_port(), rig.endpoint("http")
    on_loop(rig, lambda: setattr(rig.router, "own_listeners", [own]))
    assert call(rig, closed)[1] == 5
    assert messages(rig) == [
        f"tcp 127.0.0.1:{closed} -> direct (private): "
        f"refused: 127.0.0.1:{closed}: connection refused"
    ]
    assert call(rig, host="127.0.0.9")[1] == call(rig, host="::ffff:127.0.0.9")[1] == 2
    assert call(rig, own[1])[1] == 2
    assert on_loop(rig, rig.router.table.counts).refused == 4


def test_a_sniffed_name_decides(rig):
    use(rig, "blocked.test -> block", "regexp:^ads -> block", sniff=[rig.port])
    for name in (b"blocked.test", b"ads.test"):
        client, code = call(rig)
        client.sendall(get(name))
        with pytest.raises(ConnectionResetError):
            client.recv(1)
        assert code == 0
    long = get(b"a.test").replace(b"Host", b"Pad: " + b"x" * 9000 + b"\r\nHost")
    for first in (get(b"a.test"), long, b"\0 no name"):
        call(rig, early=first)
        assert read(rig.accept(), len(first)) == first
    assert [flow.name for flow in rig.flows()] == ["a.test", "a.test", None]


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("hello", [client_hello, lambda name: get(name.encode())])
def test_a_hello_is_checked_on_a_port_that_is_not_sniffed(rig, is_early, hello):
    use(rig, "blocked.test -> block")
    allowed, blocked = hello("a.test"), hello("blocked.test")
    client, _ = call(rig, early=allowed * is_early)
    site = rig.accept()
    if not is_early:
        assert len(rig.flows()) == 1
        client.sendall(allowed)
    assert read(site, len(allowed)) == allowed
    client, _ = call(rig, early=blocked * is_early)
    if not is_early:
        site = rig.accept()
        client.sendall(blocked)
        assert read_all(site) == b""
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    assert f"tcp blocked.test:{rig.port} -> block (rule 1)" in messages(rig)
    eventually(lambda: [flow.name for flow in rig.flows()] == ["a.test"])
    assert use(rig, "a.test -> block") == 1


def test_a_tls_hello_is_waited_for_and_never_passed_on_unfinished(rig, monkeypatch):
    monkeypatch.setattr(streams, "ODD_PORT_TIMEOUT", 0)
    use(rig, "blocked.test -> block")
    hello, (client, _), site = client_hello("a.test"), call(rig), rig.accept()
    client.sendall(hello[:50])
    site.settimeout(0.1)
    with pytest.raises(TimeoutError):
        site.recv(1)
    client.sendall(hello[50:])
    assert read(rig.keep(site), len(hello)) == hello
    monkeypatch.setattr(streams, "HELLO_TIMEOUT", 0.05)
    (client, _), site = call(rig), rig.accept()
    client.sendall(hello[:50])
    for end in (client, site):
        with pytest.raises(ConnectionResetError):
            end.recv(1)


def test_a_reload_ends_a_flow_whose_hello_is_still_awaited(rig):
    use(rig, "blocked.test -> block")
    client, _ = call(rig)
    eventually(rig.flows)
    assert use(rig, "127.0.0.1 -> block") == 1
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_a_silent_client_hears_the_server_first(rig):
    site = rig.keep(socket.create_server(("127.0.0.1", 0)))
    use(rig, "blocked.test -> block", sniff=[port := site.getsockname()[1]])
    client, _ = call(rig, port)
    rig.keep(site.accept()[0]).sendall(b"220")
    assert read(client, 3) == b"220"


def test_names_seen_in_answers_count(rig):
    on_loop(rig, lambda: see(rig.router.judge, "blocked.test", "127.0.0.1"))
    assert call(rig)[1] == 2


def test_a_reload_judges_open_flows_and_handshakes_again(rig):
    use(rig, "blocked.test -> block", sniff=[rig.port])
    named, _ = call(rig, early=get(b"a.test"))
    kept, _ = call(rig, early=get(b"b.test"))
    sites = [rig.accept(), rig.accept()]
    eventually(lambda: len(rig.flows()) == 2)
    assert use(rig, "a.test -> block") == 1
    with pytest.raises(ConnectionResetError):
        named.recv(1)
    assert [flow.client for flow in rig.flows()] == [kept.getsockname()]
    greeted = rig.connect("socks", GREETING)
    assert read(greeted, 2) == b"\x05\x00"
    assert use(rig, "127.0.0.1 -> block") == len(sites) - 1
    greeted.sendall(request(rig.port))
    assert reply_code(greeted) == 2


def test_a_reload_reaches_a_flow_that_is_being_dialled(rig):
    full = rig.keep(socket.create_server(("127.0.0.1", 0), backlog=0))
    rig.keep(socket.create_connection(full.getsockname()))
    client = rig.connect("socks", GREETING + request(full.getsockname()[1]))
    assert read(client, 2) == b"\x05\x00"
    client.settimeout(0.1)
    with pytest.raises(TimeoutError):
        client.recv(1)
    use(rig, "127.0.0.1 -> block")
    rig.keep(full.accept()[0])  # makes room for the SYN when it is sent again
    assert reply_code(rig.keep(client)) == 2


def test_a_pause_outranks_the_rules_and_passwords_outrank_both(rig):
    use(rig, "127.0.0.1 -> block", paused=True)
    assert call(rig)[1] == 0
    use(rig)
    rig.apply(users={"al": "pw"})
    assert read_all(rig.connect("socks", GREETING + request(rig.port))) == b"\x05\xff"


def test_the_limit_on_flows_holds(rig, monkeypatch):
    monkeypatch.setattr(rig.router.table.flows, "limit", 2)
    rig.flows()
    assert [call(rig)[1] for _ in range(3)] == [0, 0, 1]


def test_a_servers_greeting_can_show_the_protocol(rig):
    site = rig.keep(socket.create_server(("127.0.0.1", 0)))
    use(rig, "protocol:ssh -> block")
    client, _ = call(rig, site.getsockname()[1])
    rig.keep(site.accept()[0]).sendall(b"SSH-2.0-server\r\n")
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_a_signature_that_stalls_takes_the_protective_route(rig):
    use(rig, "protocol:bittorrent -> block")
    stalled, _ = call(rig, early=b"\x13BitTor")
    call(rig, early=b"GE")
    assert read(rig.accept(), 2) == b"GE"
    with pytest.raises(ConnectionResetError):
        stalled.recv(1)
