"""HTTP: the Host sniffer, a proxied request with its response, and a proxy's answer to CONNECT."""

import asyncio
from contextlib import suppress
from functools import cache

import httptools

from fuzz.inputs import SEPARATOR, check_message, joined, split, words
from fuzz.peers import Script, ScriptedProxy, finish, steps
from fuzz.targets.tls import sniffed
from turnout.core.protocols import Refused
from turnout.ext.connect import is_plain, parse_connect
from turnout.ext.sniff import stream_name
from turnout.proxy.client import Wire, canonical_host
from turnout.proxy.http import Exchange, OriginFailed
from turnout.proxy.http_messages import BadRequest, Request, error_response, parse_request
from turnout.upstream.proxies import _final_status

MAX_LENGTH = 1024
WORDS = [
    *words("GET HEAD OPTIONS TRACE CONNECT http:// HTTP/1.0 HTTP/1.1 \r\n 0\r\n\r\n [::1] 0x7f"),
    *words("\r\nHost: \r\nContent-Length: \r\nTransfer-Encoding:chunked \r\nConnection: close"),
    *words("\r\nUpgrade:a upgrade \r\nExpect:100-continue \r\nMax-Forwards: 100 101 204 304 407"),
    SEPARATOR,
]

_loop = cache(asyncio.new_event_loop)


def run(data: bytes) -> None:
    kind, data = data[:1], data[1:]
    if kind == b"S":
        sniffed(stream_name, data)
    elif kind == b"P":
        whole, in_pieces = (_proxy_answer(Script(data, step)) for step in steps(data))
        assert whole == in_pieces
    elif kind == b"C":
        _read_natively(data)
    else:
        _proxied(*split(data, 2))


def _read_natively(data: bytes) -> None:
    if (plain := parse_connect(data)) and is_plain(plain[1]):
        size, request = parse_request(data)
        assert plain == (size, request.host.encode(), request.port) and not request.has_body


def _proxy_answer(peer: Script) -> object:
    talk = ScriptedProxy(peer)
    try:
        return finish(_final_status(talk)), talk.rest
    except Refused as refused:
        check_message(refused)
        return refused.refusal


def _proxied(asked: bytes, answered: bytes) -> None:
    client = Wire(Script(asked, steps(asked)[len(asked) % 2]))
    try:
        request = finish(client.take(parse_request))
    except EOFError:
        assert parse_request(asked) is None
        return
    except BadRequest as error:
        assert error_response(error.status, str(error)).count(b"\r\n\r\n") == 1
        return
    size, whole = parse_request(asked)
    assert (whole.head, asked[size:]) == (request.head, client.unread + client.socket.unread)
    assert canonical_host(request.host.encode()) == request.host and 0 < request.port < 65536
    assert request.credentials is None or b":" not in request.credentials[0]
    if request.head.method != b"CONNECT" and request.forwards_left != 0:
        _forward(request, client, _Server(Script(answered, steps(answered)[len(answered) % 2])))


class _Server(Wire):
    async def read(self) -> bytes:
        for _ in range(0 if self.bytes_read else 4):  # most requests end before the response
            await asyncio.sleep(0)
        return await super().read()


def _forward(request: Request, client: Wire, server: Wire) -> None:
    with suppress(BadRequest, OriginFailed):
        _loop().run_until_complete(Exchange(request, client, server).run())
    # A second parser must find one request at most, for the host that was judged.
    seen = _Seen()
    with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
        httptools.HttpRequestParser(seen).feed_data(server.socket.sent)
    hosts = [value for name, value in seen.fields if name == b"host"]
    assert seen.requests <= 1 and hosts in ([], [request.authority])
    assert b"proxy-authorization" not in dict(seen.fields)


class _Seen:
    def __init__(self) -> None:
        self.requests, self.fields = 0, []

    def on_message_begin(self) -> None:
        self.requests += 1

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name.lower(), value))


def seeds() -> list[bytes]:
    chunked = b"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nab\r\n0\r\nSum: 1\r\n\r\n"
    ok, upgrade = b"HTTP/1.1 200 OK\r\n", b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\nab"
    exchanges = [
        (b"GET http://a.test/p?q HTTP/1.1\r\nHost: b.test\r\n\r\n", ok + chunked),
        (b"GET http://a.test:8 HTTP/1.0\nProxy-Authorization: Basic dTpw\n\n", ok + b"\r\nab"),
        (b"POST http://[::1]/ HTTP/1.1\r\n" + chunked, ok + b"Content-Length: 2\r\n\r\nab"),
        (
            b"PUT http://a.test/ HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\nab",
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
        ),
        (b"GET http://a.test/ HTTP/1.1\r\n" + upgrade, b"HTTP/1.1 101 Switching\r\n" + upgrade),
        (b"OPTIONS http://a.test HTTP/1.1\r\nMax-Forwards: 2\r\n\r\n", ok + b"\r\n"),
        (b"CONNECT a.test:443 HTTP/1.1\r\n\r\nab", b""),
    ]
    return [
        *(b"R" + joined(*exchange) for exchange in exchanges),
        b"S\r\nGET / HTTP/1.1\r\nAccept: */*\r\nhOsT: Example.test:80 \r\n\r\n",
        b"SGET http://user@a.test:80/ HTTP/1.1\r\n",
        b"CCONNECT a-1.test:443 HTTP/1.1\r\nHost: a\r\nUser-Agent: b\r\nAccept: */*\r\n"
        b"Proxy-Connection: keep-alive\r\nConnection: close\r\n\r\nab",
        b"SCONNECT a.test:443 HTTP/1.0\n",
        b"PHTTP/1.1 100 Continue\r\n\r\n" + ok + b"Via: a\r\n\r\nab",
    ]
