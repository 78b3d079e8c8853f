import gzip
import json
import struct
import subprocess
import sys

import dns.message
import dns.rrset
import pytest

from tests.first_bytes import DHT, HANDSHAKE
from tests.hellos import client_hello, quic_initials
from turnout.config.loader import parse_config
from turnout.core.addresses import pack
from turnout.core.errors import BadInput, Failure
from turnout.replay import tracking
from turnout.replay.run import replay
from turnout.tun.crafting import ACK, FIN, SYN, datagram, split

ME, SITE = ("192.168.1.2", 40000), ("203.0.113.9", 443)
RULES = "split_tunnel:\n  rules: ['bank.example -> direct', 'ads.example -> block']\n"
HELLO = client_hello("ads.example")


def tcp(source, to, flags, sequence=0, data=b""):
    body = struct.pack("!HHIIBB6x", source[1], to[1], sequence % 2**32, 0, 80, flags) + data
    return struct.pack("!BxH5xB2x", 69, 20 + len(body), 6) + pack(source[0]) + pack(to[0]) + body


def answer(name):
    reply = dns.message.make_response(dns.message.make_query(name, "A"))
    reply.answer.append(dns.rrset.from_text(f"{name}.", 60, "IN", "CNAME", "cdn.example."))
    reply.answer.append(dns.rrset.from_text("cdn.example.", 60, "IN", "A", SITE[0]))
    return reply.to_wire()


def pcap(frames, link=101, step=1, snap=None):
    return struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, link) + b"".join(
        struct.pack("<I4xII", at * step, len(frame[:snap]), len(frame)) + frame[:snap]
        for at, frame in enumerate(frames)
    )


def pcapng(frames, link=101):
    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack(f"<II{len(body)}sI", kind, len(body) + 12, body, len(body) + 12)

    head = block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))
    packets = (block(6, struct.pack("<12xII", len(f), len(f)) + f) for f in frames)
    return head + block(1, struct.pack("<H6x", link)) + b"".join(packets)


@pytest.fixture
def run(tmp_path):
    def run(content, rules=RULES):
        (tmp_path / "capture").write_bytes(content)
        return replay(tmp_path / "capture", parse_config(rules, tmp_path / "c.yaml"), None, True)

    return run


def actions(report):
    return [row.outcome.action for row in report.flows if row.port != 53]


@pytest.mark.parametrize(
    ("link", "header"),
    [
        (1, bytes(12) + b"\x88\xa8\0\1\x81\0\0\2\x08\0"),
        (113, bytes(14) + b"\x08\0"),
        (276, b"\x08\0" + bytes(18)),
        (0, b"\2\0\0\0"),
    ],
)
def test_every_container_and_link(run, link, header):
    packet = tcp(ME, SITE, ACK, 5, HELLO)
    frames = [header + packet]
    for content in pcap(frames, link), gzip.compress(pcapng([]) + pcapng(frames, link)):
        report = run(content)
        assert (report.routing.actions["block"].bytes, report.warnings) == (len(packet), [])


def test_reordered_hello_and_reused_ports(run):
    parts = [tcp(ME, SITE, ACK, at - 9, HELLO[at : at + 40]) for at in range(0, len(HELLO), 30)]
    syn = tcp(ME, SITE, SYN, -10)
    again = [tcp(SITE, ME, FIN | ACK), tcp(ME, SITE, SYN, 7)]
    assert actions(run(pcap([syn, syn, *parts[:0:-1], *parts, *again]))) == ["block", "tunnel"]
    midstream = run(pcap([tcp(SITE, ME, ACK), parts[1], *parts]))
    assert [(row.address, row.name) for row in midstream.flows] == [(SITE[0], "ads.example")]


def test_answers_count_in_order_contest_and_expire(run):
    server = "192.168.1.1", 53
    bank, ads = (datagram(server, ME, answer(name)) for name in ("bank.example", "ads.example"))
    syns = [tcp((ME[0], port), SITE, SYN) for port in (5001, 5002, 5003)]
    frames = [syns[0], bank, syns[1], ads, syns[2]]
    assert actions(run(pcap(frames))) == ["tunnel", "direct", "block"]
    assert actions(run(pcap(frames, step=5000))) == ["tunnel"] * 3
    stream = len(answer("bank.example")).to_bytes(2) + answer("bank.example")
    halves = [tcp(server, ME, ACK, 0, stream[:9]), tcp(server, ME, ACK, 9, stream[9:])]
    assert actions(run(pcap([*halves, syns[0]]))) == ["direct"]


@pytest.mark.parametrize("ends", [(ME, SITE), (("fd00::2", 40000), ("2001:db8::9", 443))])
def test_fragmented_quic(run, ends):
    packets = [datagram(*ends, each.ljust(1300, b"\0")) for each in quic_initials("ads.example")]
    report = run(pcap([piece for packet in packets for piece in reversed(split(packet))]))
    assert (actions(report), report.warnings) == (["block"], [])


def test_whatever_is_lost_is_said(run, monkeypatch):
    frames = [tcp((ME[0], port), SITE, ACK, 0, HELLO) for port in (5001, 5002)]
    for content in pcap(frames), pcapng(frames), gzip.compress(pcap(frames), 0):
        report = run(content[:-20])
        assert actions(report) == ["block"]
        assert "cut short" in report.warnings[0]
    report = run(pcap(frames, snap=60))
    assert report.routing.total.bytes == sum(map(len, frames))
    assert "only in part" in report.warnings[0]
    assert "which app" in run(pcap(frames), "split_tunnel: {rules: ['app:curl']}").warnings[0]
    monkeypatch.setattr(tracking, "MAX_OPEN_FLOWS", 1)
    assert "ended early" in run(pcap(frames)).warnings[0]


def test_clear_errors(run, monkeypatch):
    for content in b"", b"<html>", b"\x1f\x8bx", pcapng([])[:14], pcap([bytes(40)], 127):
        with pytest.raises(BadInput, match=r"no capture|not a pcap|link type is 127"):
            run(content)
    monkeypatch.setitem(sys.modules, "scapy.utils", None)
    with pytest.raises(Failure, match=r"turnout\[replay\]"):
        run(pcap([]))


def test_the_command_shows_what_an_edit_changes(tmp_path):
    (tmp_path / "a.yaml").write_text(RULES)
    (tmp_path / "b.yaml").write_text(RULES.replace("block", "direct"))
    (tmp_path / "c").write_bytes(pcap([tcp(ME, SITE, ACK, 0, HELLO)]))
    argv = [sys.executable, "-m", "turnout", "replay", tmp_path / "c", "--flows"]
    argv += ["--config", tmp_path / "a.yaml", "--against", tmp_path / "b.yaml"]
    assert "block, rule 2  direct, rule 2" in subprocess.check_output(argv, text=True)
    (change,) = json.loads(subprocess.check_output([*argv, "--json"]))["changes"]
    assert (change["flows"], change["examples"]) == (1, ["ads.example"])


def test_protocols_and_source_ports_are_judged(run):
    rules = "split_tunnel:\n  rules: ['protocol:bittorrent -> block', 'source-port:40002']\n"
    peer, second, third = (SITE[0], 6881), (ME[0], 40001), (ME[0], 40002)
    frames = [tcp(ME, peer, SYN), tcp(ME, peer, ACK, 1, HANDSHAKE[:5])]
    frames += [tcp(ME, peer, ACK, 6, HANDSHAKE[5:]), datagram(ME, peer, DHT)]
    frames += [datagram(second, peer, b"other"), datagram(third, peer, b"other")]
    assert [flow.outcome.rule for flow in run(pcap(frames), rules).flows] == [1, 1, None, 2]


def test_a_schedule_is_judged_at_the_time_of_each_flow(tmp_path):
    hour, capture = 3600, tmp_path / "day.pcap"
    flows = [tcp((ME[0], 40000 + number), SITE, SYN) for number in range(25)]
    capture.write_bytes(pcap([b"", *flows[1:]], step=hour))
    config = parse_config("split_tunnel: {rules: ['time:22:00-07:00 -> block']}", tmp_path / "c")
    rows = replay(capture, config, None, list_flows=True).flows
    assert sorted(row.outcome.action for row in rows) == ["block"] * 9 + ["tunnel"] * 15
