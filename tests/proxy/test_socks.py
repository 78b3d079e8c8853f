import socket
import time

import pytest

from tests.proxy.rig import read, read_all
from tests.waiting import eventually
from turnout.core.protocols import Refusal
from turnout.proxy.client import canonical_host
from turnout.proxy.socks import REPLY_CODES, encode_endpoint

HELLO = b"\x05\x01\x00"


def request(host, port, command=1):
    return bytes([5, command, 0]) + encode_endpoint(host, port)


def request4(port, rest=b"\x7f\0\0\x01me\0"):
    return b"\x04\x01" + port.to_bytes(2) + rest


def datagram(host, port, payload, fragment=0):
    return bytes([0, 0, fragment]) + encode_endpoint(host, port) + payload


def associate(rig, declared_port=0):
    control = rig.connect("socks", HELLO + request("0.0.0.0", declared_port, 3))
    reply = read(control, 12)
    assert reply[:10] == b"\x05\x00\x05\x00\x00\x01\x7f\0\0\x01"
    return control, ("127.0.0.1", int.from_bytes(reply[10:]))


def test_pipelined_handshake_data_and_half_close(rig):
    client = rig.connect("socks", HELLO + request("A.test.", rig.port) + b"early")
    client.shutdown(socket.SHUT_WR)
    site = rig.accept()
    assert read_all(site) == b"early"
    assert [(f.host, f.listener) for f in rig.flows()] == [("a.test", rig.endpoint("socks"))]
    bound = encode_endpoint(*site.getpeername())
    site.sendall(b"late")
    site.close()
    assert read_all(client) == b"\x05\x00\x05\x00\x00" + bound + b"late"


def test_password_handshake_a_byte_at_a_time(rig):
    rig.apply(users={"al": "pw", "bo": "other"})
    client = rig.connect("socks")
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in b"\x05\x02\x00\x02\x01\x02al\x02pw" + request("127.0.0.1", rig.port):
        client.sendall(bytes([byte]))
        time.sleep(0.001)
    rig.accept().sendall(b"banner")
    assert read(client, 14)[:6] == b"\x05\x02\x01\x00\x05\x00"
    assert read(client, 6) == b"banner"


def test_passwords_cannot_be_skipped(rig):
    rig.apply(users={"al": "pw", "bo": "other"})
    assert read_all(rig.connect("socks", HELLO + request("a.test", rig.port))) == b"\x05\xff"
    for login in (b"\x01\x02al\x05other", b"\x01\x03alp\x01w", request("a.test", rig.port)):
        assert read_all(rig.connect("socks", b"\x05\x01\x02" + login)) == b"\x05\x02\x01\x01"
    assert read_all(rig.connect("socks", request4(rig.port)))[1] == 93


def test_reply_codes_are_honest(rig):
    assert REPLY_CODES.keys() == set(Refusal)
    for message, code in [
        (request("nodeless.test", rig.port), 1),
        (request("blocked.test", rig.port), 2),
        (request("0x7f.9", rig.port), 2),
        (request("missing.test", rig.port), 4),
        (request("a b", rig.port), 4),
        (request("a.test", rig.closed_port()), 5),
        (request("a.test", rig.port, command=2), 7),
        (b"\x05\x01\x00\x09", 8),
    ]:
        reply = read_all(rig.connect("socks", HELLO + message + b"early"))
        assert (len(reply), reply[3]) == (12, code), message


def test_socks4_and_4a(rig):
    for rest in (b"\x7f\0\0\x01me\0", b"\0\0\0\x01\0a.test\0"):
        client = rig.connect("socks", request4(rig.port, rest) + b"early")
        assert read(client, 8)[:2] == b"\0\x5a"
        assert read(rig.accept(), 5) == b"early"
    assert read_all(rig.connect("socks", request4(rig.port, b"\0\0\0\1\0blocked.test\0")))[1] == 91


def test_the_wrong_protocol_is_named(rig):
    assert b"is the SOCKS port" in read_all(rig.connect("socks", b"GET / HTTP/1.1\r\n\r\n"))
    assert b"not SOCKS" in read_all(rig.connect("http", HELLO))


def test_each_udp_destination_is_judged_and_replies_name_their_sender(rig):
    control, relay = associate(rig)
    client, blocked, peers = rig.udp(), rig.udp("127.0.0.9"), [rig.udp(), rig.udp("127.0.0.2")]
    client.sendto(datagram(*blocked.getsockname(), b"no"), relay)
    for peer in peers:
        client.sendto(datagram(*peer.getsockname(), b"ping"), relay)
        payload, outside = peer.recvfrom(99)
        peer.sendto(payload.upper(), outside)
        assert client.recv(99) == datagram(*peer.getsockname(), b"PING")
    blocked.setblocking(False)
    with pytest.raises(BlockingIOError):
        blocked.recv(99)
    assert rig.flows()
    control.close()
    eventually(lambda: not rig.flows())


def test_ipv6_listener_and_destinations(rig):
    try:
        client, peer = rig.udp("::1"), rig.udp("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    rig.apply(address="::1")
    reply = read(rig.connect("socks", HELLO + request("::", 0, 3)), 24)
    assert reply[:-2] == b"\x05\x00\x05\x00\x00" + encode_endpoint("::1", 0)[:-2]
    target = peer.getsockname()[:2]
    client.sendto(datagram(*target, b"ping"), ("::1", int.from_bytes(reply[-2:])))
    peer.sendto(*peer.recvfrom(99))
    assert client.recv(99) == datagram(*target, b"ping")


@pytest.mark.parametrize("declared", [True, False])
def test_udp_takes_only_whole_datagrams_from_its_client(rig, declared):
    client, peer = rig.udp(), rig.udp()
    _control, relay = associate(rig, client.getsockname()[1] if declared else 0)
    target = peer.getsockname()
    rig.udp("127.0.0.2").sendto(datagram(*target, b"another address"), relay)
    if not declared:
        client.sendto(datagram(*target, b"first"), relay)
        assert peer.recv(99) == b"first"
    rig.udp().sendto(datagram(*target, b"another port"), relay)
    client.sendto(datagram(*target, b"fragment", 1), relay)
    client.sendto(b"\0\0", relay)
    client.sendto(datagram(*target, b"whole"), relay)
    assert peer.recv(99) == b"whole"


@pytest.mark.parametrize(
    "host",
    ["127.1", "0X7F.1", "2130706433", "0177.0.0.1", "127.0.0.1.", "::ffff:7f00:1", "\uff1127.1"],
)
def test_every_spelling_of_an_address_is_that_address(host):
    assert canonical_host(host.encode()) == "127.0.0.1"


@pytest.mark.parametrize(
    "host", [b"", b"1.2.3.4.5", b"256.1.1.1", b"4294967297", b"09.1", b"a.1", b"a\0b", b"\xff"]
)
def test_a_host_that_is_neither_name_nor_address_is_refused(host):
    with pytest.raises(ValueError):
        canonical_host(host)
