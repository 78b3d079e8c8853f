"""SOCKS: what a client sends us, what a proxy answers, and the UDP header in both directions."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from fuzz.inputs import check_message, cuts, exact
from fuzz.peers import Script, ScriptedProxy, finish, steps
from turnout.core.protocols import Refused
from turnout.ext import socks as native
from turnout.proxy.client import Rejected, Wire, canonical_host, socks_host
from turnout.proxy.socks import CONNECT, _destination, _handshake4, _handshake5, encode_endpoint
from turnout.upstream import socks as dialer

MAX_LENGTH = 1024
WORDS = [b"\5\1\0", b"\5\0", b"\0\0\0\1", b"0x7f", b"::ffff:", b"%lo", b"xn--", "\u3002".encode()]

_PARSERS = (
    native.parse_greeting,
    native.parse_password,
    native.parse_request,
    native.parse_request4,
)


def run(data: bytes) -> None:
    mode, data = int.from_bytes(data[:1]), data[1:]
    if mode & 3 == 0:
        _datagram(data)
    elif mode & 3 == 1:
        _prefixes_agree(_PARSERS[mode >> 2 & 3], data)
    else:
        side = _serve if mode & 3 == 2 else _dial
        whole, in_pieces = (side(Script(data, step), mode >> 2) for step in steps(data))
        assert whole == in_pieces


def _outcome(parse: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return parse(exact(data))
    except native.Malformed as error:
        return type(error)


def _prefixes_agree(parse: Callable[[bytes], Any], data: bytes) -> None:
    whole = _outcome(parse, data)
    assert all(_outcome(parse, data[:cut]) in (None, whole) for cut in cuts(data))
    if isinstance(whole, tuple):
        assert (_outcome(parse, data[: whole[0]]), parse(data[: whole[0] - 1])) == (whole, None)


def _serve(peer: Script, options: int) -> object:
    gate = SimpleNamespace(
        needs_password=options & 1,
        knows=lambda user, *_: user == b"u",
        complain=lambda *_: None,
        handshake=lambda *_: nullcontext(),
    )
    client = SimpleNamespace(wire=Wire(peer), gate=gate, source="127.0.0.1")
    try:
        command, target = finish((_handshake4 if options & 2 else _handshake5)(client))
        host, port = _destination(client, target, b"")
    except Rejected as rejected:
        return peer.sent + rejected.reply
    except (EOFError, native.Malformed):
        return peer.sent
    _check_host(host)
    return peer.sent, command, host, port, client.wire.unread + peer.unread


def _check_host(host: str) -> None:
    """The rules and the next proxy see one and the same destination."""
    assert canonical_host(host.encode()) == host
    _, (is_name, given, _) = native.parse_datagram(bytes(3) + dialer.encode_endpoint(host, 1))
    assert socks_host(is_name, given) == host


def _dial(peer: Script, options: int) -> object:
    talk, login = ScriptedProxy(peer), ("u", "p") if options & 1 else ("", "")
    request = dialer.request(talk, CONNECT, ("a.test", 1), login, pipelined=bool(options & 2))
    try:
        return finish(request), talk.rest, peer.sent
    except Refused as refused:
        check_message(refused)
        return refused.refusal, peer.sent


def _datagram(data: bytes) -> None:
    from_proxy: list[tuple[bytes, str, int]] = []
    link = SimpleNamespace(_on_datagram=lambda *fields: from_proxy.append(fields))
    dialer.SocksLink._received(link, data, ("127.0.0.1", 1))
    try:
        size, (is_name, given, port) = native.parse_datagram(exact(data))
    except native.Malformed:
        assert not from_proxy
        return
    for payload, sender, sender_port in from_proxy:
        assert (payload, sender_port) == (data[size:], port) and sender.isprintable()
        assert native.parse_datagram(bytes(3) + encode_endpoint(sender, port))[1][2] == port
    try:
        host = socks_host(is_name, given)
    except ValueError:
        return
    _check_host(host)


def seeds() -> list[bytes]:
    names = (b"Example.test.", b"0x7f.1", b"[::1]", "b\xfccher.test".encode())
    hosts = [b"\1\xc0\0\2\1", b"\4" + bytes(10) + b"\xff\xff\x0a\0\0\1"]
    hosts += [bytes([3, len(name)]) + name for name in names]
    found = []
    for target in (host + b"\1\xbb" for host in hosts):
        found += [b"\0\0\0\0" + target + b"data", b"\2\5\1\0\5\1\0" + target + b"data"]
        found += [b"\3\5\0\5\0\0" + target + b"data", b"\x09\5\1\0" + target]
    old = b"\4\1\0\x50\0\0\0\1user\0a.test\0"
    logins = [b"\6\5\2\0\2\1\1u\1p\5\3\0" + target, b"\x0f\5\2\1\0\5\0\0" + target]
    return [*found, *logins, b"\1\5\1\0", b"\5\1\1u\1p", b"\x0d" + old, b"\x0a" + old]
