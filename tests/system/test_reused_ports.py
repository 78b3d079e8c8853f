"""Traffic takes its own program's route, whoever had its port before or has it next."""

import contextlib
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from functools import partial

import pytest

from tests.hellos import quic_initials
from tests.lab.neighbours import bound, load_rules
from tests.lab.plan import HOST, NODES, Port
from tests.waiting import eventually
from turnout.firewall.nft_steering import CHECKED_DATAGRAMS

PROGRAM = """
import contextlib, os, select, socket, struct, sys
for verb, *words in map(str.split, sys.stdin):
    if verb == "open":
        sender = socket.socket(type=socket.SOCK_DGRAM)
        sender.settimeout(30)
        sender.bind(("", int(words[0])))
    elif verb == "bind":
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, words[0].encode())
    elif verb == "dial":
        sender = socket.socket()
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sender.bind(("", int(words[0])))
        sender.setblocking(False)
        sender.connect_ex((sys.argv[1], int(sys.argv[2])))
    elif verb == "send" and sender.type == socket.SOCK_STREAM:
        select.select([], [sender], [], 0.01)
        with contextlib.suppress(OSError):
            sender.send(words[0].encode())
    elif verb == "wait":
        select.select([], [sender], [], float(words[0]))
    elif verb == "read":
        is_there = select.select([sender], [], [], float(words[0]))[0]
        print(sender.recv(999).hex() if is_there else "", end="")
    elif verb == "become":
        os.setuid(int(words[0]))
    elif verb == "close":
        sender.close()
    elif verb.startswith("to-"):
        sender.sendto(bytes.fromhex(words[0]), (sys.argv[1], int(verb[3:])))
    else:
        sender.sendto(words[0].encode(), (sys.argv[1], int(sys.argv[2])))
        while verb == "ask" and not sender.recv(999).endswith(words[0].encode()):
            pass
    print(flush=True)
"""


class Program:
    def __init__(self, lab, name, site):
        python = shutil.copy(os.path.realpath(sys.executable), lab.folder / name)
        argv = python, "-c", PROGRAM, site.v4, +Port.ECHO
        self.process = subprocess.Popen(
            **lab.host.invocation(argv, {"PYTHONHOME": sys.base_prefix}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *commands):
        """Returns what the last one read."""
        for command in commands:
            print(command, file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
            assert line, f"{command} failed"
        return bytes.fromhex(line)


@pytest.mark.parametrize("offload", [True, False])
def test_a_datagram_that_outlives_its_socket(turnout, lab, offload):
    site = lab.site()
    rule = "process:direct-app -> direct"
    turnout.serve("gateway", rule, nodes=["socks"], gateway={"offload": offload})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)

    def went_to(payload):
        def destinations():
            return {each.destination for each in lab.wire.packets() if payload in each.data}

        eventually(destinations, f"{payload} has left")
        return destinations() & {site.v4, lab.socks.address}

    with direct.process, tunnelled.process:
        with turnout.frozen():
            tunnelled("open 25000", "send first-of-two", "send second-of-two", "close")
            direct("open 25000")
        assert went_to(b"first-of-two") == went_to(b"second-of-two") == {lab.socks.address}

        direct("close", "open 25001", "ask first")
        with turnout.frozen():
            direct("send its-last-words", "close")
            tunnelled("open 25001", "send after-a-direct-program", "close")
        assert went_to(b"its-last-words") == {site.v4}
        assert went_to(b"after-a-direct-program") == {lab.socks.address}


def test_a_port_that_changes_hands_while_its_flow_is_judged(turnout, lab):
    site, start, secret = lab.site(), quic_initials("bank.example")[0], b"for the tunnel"
    rules = "news.example -> socks", "process:direct-app -> direct"
    turnout.serve("gateway", *rules, nodes=["socks"], gateway={"offload": True})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)

    def destinations():
        return {each.destination for each in lab.wire.packets() if secret in each.data}

    with direct.process, tunnelled.process:
        # The answer shows that the daemon knows the program, and waits for the rest of the hello.
        direct("open 25000", f"to-443 {start.hex()}", "ask ready", "close")
        tunnelled("open 25000", f"to-443 {secret.hex()}")
        eventually(destinations, "the second program's datagram has left")
        assert destinations() & {site.v4, lab.socks.address} == {lab.socks.address}


@pytest.mark.parametrize("rule", ["process:direct-app", "user:root"])
def test_a_datagram_that_is_queued_twice_is_not_taken_for_the_next_programs(turnout, lab, rule):
    """The second time its socket has closed, so it has no user, like one of the kernel's own."""
    site, (start, end), own = lab.site(), quic_initials("bank.example"), b"its own"
    rules = "news.example -> block", f"{rule} -> direct"
    turnout.serve("gateway", *rules, nodes=["socks"], gateway={"offload": True})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)

    with direct.process, tunnelled.process:
        tunnelled("become 65534", "open 25000", f"to-443 {start.hex()}", "ask ready", "close")
        direct("open 25000", f"to-443 {end.hex()}", "ask later", f"to-443 {own.hex()}")
        eventually(lambda: any(own in p.data for p in lab.wire.packets()), "it is judged")
    assert not [p for p in lab.wire.packets() if start in p.data and p.destination == site.v4]


@pytest.mark.parametrize("offload", [True, False])
def test_a_datagram_that_meets_the_translation_of_an_ended_flow(turnout, lab, offload):
    site = lab.site()
    rule = "process:direct-app -> direct"
    turnout.serve("gateway", rule, nodes=["wireguard"], gateway={"offload": offload})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)

    def went_directly(payload):
        return any(payload in p.data and p.destination == site.v4 for p in lab.wire.packets())

    with direct.process, tunnelled.process:
        tunnelled("open 25000", "ask first")
        with turnout.frozen():
            tunnelled("close", "open 25000", "send secret", "close")
            direct("open 25000")
        direct("ask own")
        tunnelled("open 25001", "ask second")
        with turnout.frozen():
            tunnelled("close")
            direct("open 25001", "send only-once")
        eventually(lambda: went_directly(b"only-once"), "the direct datagram has left")
    assert not went_directly(b"secret")


@pytest.mark.parametrize("begin", ["open", "dial"], ids=["udp", "tcp"])
@pytest.mark.parametrize("node", ["socks", "wireguard"])
@pytest.mark.parametrize("offload", [True, False])
def test_programs_that_take_turns_on_a_port_at_random(turnout, lab, offload, node, begin):
    site, dice = lab.site(), random.Random(1)
    rule = "process:direct-app -> direct"
    turnout.serve("gateway", rule, nodes=[node], gateway={"offload": offload})
    programs = {name: Program(lab, f"{name}-app", site) for name in ("direct", "tunnelled")}

    def take_turn(port):
        name, count = dice.choice(list(programs)), dice.randrange(3)
        programs[name](f"{begin} {port}", *[f"send {name}-{port}"] * count)
        time.sleep(dice.choice((0, 0, 0.002, 0.01)))
        programs[name]("close")

    def sent_directly():
        return b" ".join(each.data for each in lab.wire.packets() if each.destination == site.v4)

    def goes_direct(port):
        if begin == "dial":  # one that met the remains of another may have been reset
            programs["direct"]("close", f"dial {port}", "wait 0.1")
        programs["direct"](f"send last-{port}")
        return b"last-%d" % port in sent_directly()

    # The kernel's translation for WireGuard has the rarest races: about one port in a hundred.
    ports = 150 if (offload, node, begin) == (True, "wireguard", "open") else 20
    with programs["direct"].process, programs["tunnelled"].process:
        for port in range(25000, 25000 + ports):
            for _ in range(3):
                with turnout.frozen() if dice.random() < 0.5 else contextlib.nullcontext():
                    for _ in range(dice.randint(1, 3)):
                        take_turn(port)
            programs["direct"](f"{begin} {port}")
            eventually(partial(goes_direct, port), f"port {port} has its own route")
            programs["direct"]("close")
    assert not re.findall(rb"tunnelled-\d+", sent_directly())


def silent_server(lab, site):
    server = lab.internet.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((site.v4, 4999))
    return server


@pytest.mark.parametrize("meanwhile", ["nothing", "flush", "restart", "crash"])
def test_a_late_direct_answer_does_not_open_the_port_for_the_next_program(turnout, lab, meanwhile):
    site = lab.site()
    rule = "process:direct-app -> direct"
    turnout.serve("gateway", rule, nodes=["wireguard"], gateway={"offload": True})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)
    server = silent_server(lab, site)

    def source_of(program):
        program("open 25000", "to-4999 00")
        source = server.recvfrom(9)[1][0]
        program("close")
        return source

    with direct.process, tunnelled.process:
        assert source_of(direct) == HOST.v4
        assert source_of(tunnelled) == NODES["wireguard"].v4
        entries = partial(lab.host.run, "cat", "/proc/net/nf_conntrack")
        eventually(lambda: "dport=4999" not in entries(), "the tunnel's entry has gone")
        if meanwhile == "flush":
            lab.host.run("nft", "flush ruleset")
            eventually(lambda: "turnout_guard" in lab.host.run("nft", "list tables"), "a repair")
        if meanwhile in ("restart", "crash"):
            turnout.kill()
        if meanwhile == "restart":
            turnout.start()
        server.sendto(b"late", (HOST.v4, 25000))
        eventually(lambda: "dport=4999" in entries(), "the late answer has come")
        if meanwhile == "crash":
            turnout.start()
        assert source_of(tunnelled) == NODES["wireguard"].v4


@pytest.mark.parametrize("route", ["direct", "wireguard"])
def test_a_server_that_wrote_first_still_answers_its_client(turnout, lab, route):
    site, source = lab.site(), HOST if route == "direct" else NODES[route]
    rule = f"user:root -> {route}"
    turnout.serve("gateway", rule, nodes=["wireguard"], gateway={"offload": True})
    lab.host.sysctl("net/netfilter/nf_conntrack_udp_timeout", 1)
    server, client = bound(lab.host, "0.0.0.0", 1194, socket.SOCK_DGRAM), silent_server(lab, site)
    server.sendto(b"keep alive", (site.v4, 4999))
    assert client.recvfrom(99)[1][0] == source.v4
    entries = partial(lab.host.run, "cat", "/proc/net/nf_conntrack")
    eventually(lambda: "port=4999" not in entries(), "its entry has gone")
    client.sendto(b"request", (HOST.v4, 1194))
    server.sendto(b"answer", server.recvfrom(99)[1])
    assert client.recvfrom(99) == (b"answer", (HOST.v4, 1194))


def test_a_flow_on_the_port_of_an_ended_one_returns_to_the_kernel(turnout, lab):
    site = lab.site()
    settings = {"nodes": ["wireguard"], "gateway": {"enabled": True, "offload": True}}
    turnout.serve("gateway", "process:direct-app -> direct", **settings)
    program = Program(lab, "other-app", site)
    with program.process:
        program("open 25000", "ask watched", "close")
        turnout.configure(**settings)
        turnout("reload")
        program("open 25000", *(f"ask {count}" for count in range(2 * CHECKED_DATAGRAMS)))
        with turnout.frozen():
            program("ask without-the-daemon")
        assert not lab.wire.to(site.v4)


def test_a_socket_that_is_bound_to_a_link_is_not_taken_for_closed(turnout, lab):
    """Each of its first datagrams would wait for the report, and an unbound one's overtake it."""
    site = lab.site()
    rules = "process:direct-app -> direct", "process:second-app -> direct"
    turnout.serve("gateway", *rules, nodes=["socks"], gateway={"offload": True})
    direct, other = Program(lab, "direct-app", site), Program(lab, "second-app", site)
    tunnelled, server = Program(lab, "other-app", site), silent_server(lab, site)
    with direct.process, other.process, tunnelled.process:
        direct("open 25000", "bind eth0", "to-4999 00")
        other("open 25001", "to-4999 00")
        assert [server.recvfrom(9)[1][0] for _ in range(2)] == [HOST.v4] * 2
        with turnout.frozen():
            direct("to-4999 01")
            other("to-4999 02")
        assert [server.recv(9) for _ in range(2)] == [b"\1", b"\2"]

        with turnout.frozen():
            direct("close")
            tunnelled("open 25000", "bind eth0", f"to-4999 {b'secret'.hex()}")
        tunnelled("open 25002", "ask later")
    assert not [p for p in lab.wire.packets() if b"secret" in p.data and p.destination == site.v4]


def test_a_tunnels_late_answer_does_not_enter_a_direct_flow(turnout, lab):
    """The next program would get it, and a closed port's error would quote it in the clear."""
    site = lab.site()
    rule = "process:direct-app -> direct"
    turnout.serve("gateway", rule, nodes=["socks"], gateway={"offload": True})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)
    server = silent_server(lab, site)
    with direct.process, tunnelled.process:
        tunnelled("open 25000", "to-4999 00")
        node = server.recvfrom(9)[1]
        server.sendto(b"in time", node)
        assert tunnelled("read 30") == b"in time"
        tunnelled("close")
        direct("open 25000", "to-4999 00")
        assert server.recvfrom(9)[1][0] == HOST.v4
        server.sendto(b"through the tunnel", node)
        assert direct("read 0.5") == b""
        server.sendto(b"its own", (HOST.v4, 25000))
        assert direct("read 30") == b"its own"


def test_a_connection_does_not_wait_on_the_handshake_of_an_abandoned_one(turnout, lab):
    site = lab.site()
    rule = "process:direct-app -> direct"
    turnout.serve("gateway", rule, nodes=["http"], gateway={"offload": True})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)
    lost = f"type filter hook prerouting priority 0; ip daddr {lab.http.address} drop;"
    load_rules(lab.internet, f"table inet slow {{ chain in {{ {lost} }}; }}\n")
    with direct.process, tunnelled.process:
        lab.wire.forget()
        tunnelled("dial 25000")
        eventually(lambda: lab.wire.to(lab.http.address), "the node is being dialled")
        tunnelled("close")
        direct("dial 25000")
        load_rules(lab.internet, "delete table inet slow\n")
        direct("wait 5", "send its-own")
        eventually(lambda: lab.wire.shows("its-own"), "the bytes have left")
    assert {p.destination for p in lab.wire.packets() if b"its-own" in p.data} == {site.v4}


def test_a_repair_of_the_firewall_leaves_a_direct_programs_port_watched(turnout, lab):
    site = lab.site()
    rule = "process:direct-app -> direct"
    turnout.serve("gateway", rule, nodes=["socks"], gateway={"offload": True})
    direct, tunnelled = Program(lab, "direct-app", site), Program(lab, "other-app", site)
    with direct.process, tunnelled.process:
        direct("open 25000", "ask first")
        lab.host.run("nft", "flush ruleset")
        eventually(lambda: "turnout_guard" in lab.host.run("nft", "list tables"), "it is repaired")
        with turnout.frozen():
            direct("close")
            tunnelled("open 25000", "send secret")
        tunnelled("ask secret")
    reached = {each.destination for each in lab.wire.packets() if b"secret" in each.data}
    assert reached & {site.v4, lab.socks.address} == {lab.socks.address}
