"""What only the pf backend does, against the model; and its syntax, on a Mac."""

import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import pytest

from tests.firewall.mac import (
    DIRECT,
    DIRECT6,
    GUARD,
    HOST,
    HOST6,
    OTHER,
    OTHER6,
    OWN,
    OWN6,
    PRIVATE,
    STEERING,
    Mac,
)
from tests.waiting import eventually
from turnout.core.errors import Failure
from turnout.core.protocols import Exit
from turnout.firewall import pf, pf_rules
from turnout.firewall.pf import restore
from turnout.firewall.policy import (
    LIVE_TABLE,
    PERSISTENT_TABLE,
    Capture,
    Guests,
    Learned,
)

RUNNING = replace(GUARD, steering=STEERING)
GATEWAY_OFF = replace(GUARD, steering=replace(STEERING, gateway=False))
CRASH = """
import os, pathlib, sys, time
from dataclasses import replace
from tests.firewall.mac import *
from turnout.firewall.policy import Learned
policy = replace(GUARD, kill_switch=sys.argv[2] == "True", steering=replace(STEERING, paused=True))
firewall = Mac(pathlib.Path(sys.argv[1]), Pfctl).firewall()
firewall.apply(policy, {OTHER6: Learned(True, time.time() + 60)})
os.killpg(os.getpid(), 9)
"""


@pytest.fixture
def mac(tmp_path):
    return Mac(tmp_path)


@pytest.fixture
def firewall(mac):
    with closing(mac.firewall()) as opened:
        yield opened


def test_a_stand_in_address_reaches_the_daemon_or_nothing(mac, firewall):
    stand_in, neighbour = "198.19.128.1", "198.19.127.1"
    everything = replace(RUNNING, direct=(("198.19.0.0", "198.19.255.255"),))
    for paused in (False, True):
        firewall.apply(replace(everything, steering=replace(STEERING, paused=paused)), {})
        assert mac.send("utun7", OWN, stand_in) == ("utun7", OWN)
        assert mac.send("en0", HOST, stand_in) == ("utun7", HOST)
    firewall.apply(replace(everything, steering=None), {})
    assert mac.leaves(neighbour) and not mac.leaves(stand_in)


def test_steering(mac, firewall):
    firewall.apply(RUNNING, {"192.168.50.9": Learned(False, time.time() + 60)})
    assert firewall.tables() == {LIVE_TABLE, PERSISTENT_TABLE}
    assert mac.send("utun7", OWN, DIRECT, dport=53) == ("utun7", OWN)
    for destination, port in (PRIVATE, 53), (DIRECT, 53), (OTHER, 443), ("192.168.50.9", 80):
        assert mac.send("en0", HOST, destination, dport=port) == ("utun7", HOST)
    assert mac.leaves(OTHER, dport=53, group=pf_rules.OWN_GROUP) and mac.leaves(PRIVATE)


def test_direct_flows_get_their_replies(mac, firewall):
    firewall.apply(RUNNING, {OTHER: Learned(True, time.time() + 60)})
    flows = [(OWN, DIRECT), (OWN6, DIRECT6), (OWN, OTHER)]
    for proto in "tcp", "udp":
        assert all(mac.is_answered("utun7", *flow, proto) for flow in flows)
    with mac.kernel() as kernel:  # the control: taken out of the utun, it leaves and hangs
        nat = f"nat on utun7 inet from {OWN} to any -> {HOST}"
        kernel.load(pf.ANCHOR, f"{nat}\npass out on utun7 route-to (en0 192.0.2.1) inet all")
    assert mac.send("utun7", OWN, DIRECT) == ("en0", HOST)
    assert not mac.is_answered("utun7", OWN, DIRECT)


def test_the_gateway_needs_no_room_for_states(mac, firewall):
    firewall.apply(RUNNING, {OTHER: Learned(True, time.time() + 60)})
    with mac.kernel() as kernel:
        kernel.data["max_states"] = 0
    for proto in "tcp", "udp":
        for link, source in ("utun7", OWN), ("en0", HOST):
            assert all(mac.is_answered(link, source, to, proto) for to in (DIRECT, OTHER, PRIVATE))
    assert mac.send("en0", OTHER, HOST, "tcp", way="in") is None  # the control


def test_no_hello_leaves_for_a_learned_address_unchecked(mac, firewall):
    firewall.apply(GATEWAY_OFF, {OTHER: Learned(True, time.time() + 60)})
    for proto in "tcp", "udp":
        assert mac.send("en0", HOST, OTHER, proto) == ("utun7", HOST)
        assert mac.send("en0", HOST6, OTHER6, proto) is None
        assert mac.leaves(DIRECT, proto=proto)
    firewall.close()
    assert mac.leaves(DIRECT) and not mac.leaves(OTHER) and not mac.leaves(OTHER, sport=50001)

    firewall.apply(RUNNING, {})
    firewall.learn({OTHER6: Learned(True, time.time() + 60)})
    assert mac.send("en0", HOST6, OTHER6) == ("utun7", HOST6)
    assert not mac.kernel().states and firewall.held(LIVE_TABLE)["bypass"] == 0


def test_an_answer_leaves_no_state_that_outlasts_its_rule(mac, firewall):
    firewall.apply(RUNNING, {})
    assert mac.leaves(DIRECT, sport=6881)
    assert mac.send("en0", DIRECT, HOST, "udp", 4000, 6881, way="in")
    firewall.apply(replace(RUNNING, direct=()), {})
    assert not mac.leaves(DIRECT, sport=6881)


def test_inbound_connections_and_upkeep_pass(mac, firewall):
    firewall.apply(GATEWAY_OFF, {})
    for proto, port, answered in ("tcp", 80, True), ("udp", 123, True), ("udp", 4500, False):
        mac.send("en0", OTHER, HOST, proto, 7, port, way="in")
        assert mac.leaves(OTHER, proto=proto, sport=port, dport=7, flags="SA") == answered
    mac.send("en0", OTHER, HOST, "udp", 7, 50000, way="in")
    assert not mac.leaves(OTHER, sport=50000, dport=7)
    assert mac.leaves(OTHER, proto="tcp", sport=22, flags="A")
    assert not mac.leaves(OTHER, proto="tcp", sport=22, flags="S")
    assert mac.leaves("255.255.255.255", sport=68, dport=67)
    assert mac.leaves("224.0.0.22", proto="igmp")
    assert mac.leaves(OTHER6, proto="icmp6", kind=135)
    assert not mac.leaves(OTHER6, proto="icmp6", kind=128)


def test_a_change_kills_only_disallowed_states_and_expiry_none(mac, firewall, monkeypatch):
    firewall.apply(GATEWAY_OFF, dict.fromkeys((OTHER, OTHER6), Learned(True, time.time() + 60)))

    def leave(**more):
        flows = (HOST, DIRECT), (HOST6, DIRECT6), (HOST, OTHER), (HOST6, OTHER6)
        return [mac.is_answered("en0", *flow, "tcp", **more) for flow in flows]

    assert all(leave())
    firewall.apply(replace(GATEWAY_OFF, direct=GUARD.direct[:1]), {OTHER6: None})
    assert leave(flags="A") == [True, False, True, False]
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    firewall.expire()
    assert leave(flags="A")[2] and not leave(sport=50001)[2]
    assert not firewall.learned


def test_others_keep_their_rules_and_their_token(mac, firewall):
    theirs = mac.pfctl.enable()
    with mac.kernel() as kernel:
        kernel.load("com.apple/250.Other", "table <bypass> persist { 10.0.0.1 }\npass out all")
        before = dict(kernel.anchors)
    assert mac.leaves(OTHER) and mac.leaves(PRIVATE, dport=53)
    firewall.apply(GUARD, {})
    assert not mac.leaves(OTHER) and not mac.leaves(PRIVATE, dport=53)
    assert before.items() <= mac.kernel().anchors.items()
    firewall.close()
    for _ in range(2):
        restore(mac.journal(), mac.pfctl)
    kernel = mac.kernel()
    assert not any(kernel.anchors.pop(pf.ANCHOR).values())
    assert (kernel.anchors, kernel.tokens, mac.journal().settings) == (before, [theirs], {})


@pytest.mark.parametrize("kill_switch", [False, True])
def test_a_crash_during_a_pause(mac, kill_switch, request):
    command = [sys.executable, "-c", CRASH, mac.folder, str(kill_switch)]
    crashed = subprocess.run(command, cwd=request.config.rootpath, start_new_session=True)
    assert crashed.returncode == -signal.SIGKILL
    with closing(mac.firewall()) as successor:
        eventually(lambda: LIVE_TABLE not in successor.tables(), "the steering is gone")
        assert mac.leaves(DIRECT)
        assert mac.leaves(OTHER6) == mac.leaves(PRIVATE, dport=53) == (not kill_switch)
        successor.apply(GUARD, {})
        assert not mac.leaves(OTHER6) and len(mac.kernel().tokens) == 1


@pytest.mark.parametrize(
    "text", [pf_rules.ruleset(RUNNING, {}), pf_rules.leftover(RUNNING)], ids=["live", "left"]
)
def test_what_a_dead_daemons_sockets_still_hold_stays_off_the_links(mac, firewall, text):
    firewall.apply(RUNNING, {})
    with mac.kernel() as kernel:
        kernel.load(pf.ANCHOR, text)
    held = {"proto": "tcp", "flags": "A", "group": pf_rules.OWN_GROUP}
    for host, own, client in (HOST, OWN, PRIVATE), (HOST6, OWN6, OTHER6):
        assert mac.send("en0", host, client, **held) == ("en0", host)
        assert mac.send("en0", own, client, **held) is None


def test_tampering_is_seen_and_repaired(mac, firewall):
    firewall.apply(GUARD, {PRIVATE: Learned(False, time.time() + 60)})
    for tamper in (
        lambda kernel: kernel.tokens.clear(),
        lambda kernel: kernel.anchors.pop(pf.ANCHOR),
        lambda kernel: kernel.anchors[pf.ANCHOR]["tables"]["withheld"].clear(),
    ):
        with mac.kernel() as kernel:
            tamper(kernel)
        assert mac.leaves(PRIVATE) and not firewall.intact()
        firewall.apply(GUARD, {}, repair=True)
        assert not mac.leaves(PRIVATE)
    assert firewall.intact()
    with mac.kernel() as kernel:
        kernel.anchors[""]["rules"].clear()
    assert not firewall.intact()
    with pytest.raises(Failure, match="main ruleset does not call"):
        firewall.apply(GUARD, {}, repair=True)


def test_what_cannot_be_done_or_written_changes_nothing(mac, firewall):
    text = "\npass all"
    for change, cause in (
        ({"guests": Guests(lan=("en1",))}, "gateway.lan"),
        ({"guests": Guests(bridges=True)}, "gateway.containers"),
        ({"exits": (Exit("wg0", 1, 1420),)}, "WireGuard"),
        ({"direct": ((DIRECT, DIRECT + text),)}, "not an address"),
        ({"steering": replace(STEERING, tun="utun7" + text)}, "link's name"),
        ({"steering": replace(STEERING, captures=(Capture("", OWN + text, 1, 0, 53),))}, "address"),
    ):
        with pytest.raises((Failure, ValueError), match=cause):
            firewall.apply(replace(RUNNING, **change), {})
    assert list(mac.kernel().anchors) == [""] and not mac.kernel().tokens
    firewall.apply(GUARD, {})
    with pytest.raises(ValueError, match="not an address"):
        firewall.learn({OTHER + text: Learned(True, time.time() + 60)})


def test_a_refusal_by_pfctl_gives_its_cause(tmp_path):
    with pytest.raises(Failure, match="failed: pfctl: syntax error: nonsense"):
        Mac(tmp_path, pf.Pfctl).pfctl.load("nonsense")
    with pytest.raises(Failure, match="cannot run"):
        pf.Pfctl(str(tmp_path / "absent")).enable()


def test_states_as_pfctl_prints_them():
    listing = """\
ALL tcp 198.18.0.1:50000 -> 192.0.2.100:61000 -> 203.0.113.1:443       ESTABLISHED:ESTABLISHED
ALL tcp 192.0.2.100:22 <- 203.0.113.2:50000       ESTABLISHED:ESTABLISHED
ALL tcp fe80::1%lo0[49152] -> fe80::1%lo0[8021]       ESTABLISHED:ESTABLISHED
ALL udp 192.0.2.100:5353 -> 192.168.0.1:5353       SINGLE:NO_TRAFFIC
ALL 47 2001:db8::1 -> 2001:db8::2       SINGLE:NO_TRAFFIC
utun7 udp 198.18.0.1:50000 -> 203.0.113.3:53       SINGLE:NO_TRAFFIC
"""
    expected = {(OWN, "203.0.113.1"), ("2001:db8::1", "2001:db8::2")}
    assert pf.disallowed(listing, RUNNING, {}) == expected


def test_every_address_is_written_as_two_halves():
    assert pf_rules.networks([("0.0.0.0", "255.255.255.255")]) == ["0.0.0.0/1", "128.0.0.0/1"]


@pytest.mark.other_os
@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS's pfctl")
@pytest.mark.parametrize("change", [{}, {"gateway": False}, {"paused": True}])
def test_the_real_pfctl_parses_the_rules(change):
    policy = replace(RUNNING, steering=replace(STEERING, **change))
    contents = {"direct": pf_rules.networks(policy.direct), "bypass": []}
    for rules in pf_rules.ruleset(policy, contents), pf_rules.leftover(policy):
        command = [pf.PROGRAM, "-a", pf.ANCHOR, "-nf", "-"]
        parsed = subprocess.run(command, input=rules, capture_output=True, text=True)
        assert parsed.returncode == 0, parsed.stderr
