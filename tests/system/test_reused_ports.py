"""A datagram takes its own program's route, whoever has its port by the time that it is judged."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.hellos import quic_initials
from tests.lab.plan import Port
from tests.waiting import eventually

PROGRAM = """
import os, socket, sys
for verb, *words in map(str.split, sys.stdin):
    if verb == "open":
        sender = socket.socket(type=socket.SOCK_DGRAM)
        sender.settimeout(30)
        sender.bind(("", int(words[0])))
    elif verb == "become":
        os.setuid(int(words[0]))
    elif verb == "close":
        sender.close()
    elif verb == "to-443":
        sender.sendto(bytes.fromhex(words[0]), (sys.argv[1], 443))
    else:
        sender.sendto(words[0].encode(), (sys.argv[1], int(sys.argv[2])))
        while verb == "ask" and not sender.recv(999).endswith(words[0].encode()):
            pass
    print("done", flush=True)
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
        for command in commands:
            print(command, file=self.process.stdin, flush=True)
            assert self.process.stdout.readline() == "done\n"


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
