"""What a proxy reads from HTTP messages and changes in them (RFC 9110, RFC 9112)."""

import base64
import re
from dataclasses import dataclass
from http import HTTPStatus

import h11

from turnout.core.text import printable
from turnout.proxy.client import canonical_host

MAX_HEAD_BYTES = 64 * 1024
MAX_FORWARDS = 10**9

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authentication-info",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"upgrade",
    }
)
_FRAMING = frozenset({b"content-length", b"transfer-encoding"})
_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"})
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FOLDED_LINE = re.compile(rb"\n[ \t]")
_URL = re.compile(rb"http://([^/?#]*)([^#]*)(?:#.*)?", re.IGNORECASE)
_AUTHORITY = re.compile(rb"(\[[0-9A-Fa-f]*:[0-9A-Fa-f:.]+\]|[\w.-]+)(?::([0-9]{0,5}))?")


class BadRequest(Exception):
    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(slots=True)
class Request:
    head: h11.Request
    parser: h11.Connection  # has seen the head; reads the body and frames the response
    host: str
    port: int
    authority: bytes
    path: bytes

    @property
    def has_body(self) -> bool:
        length = field(self.head, b"content-length")
        return int(length or 0) > 0 or bool(field(self.head, b"transfer-encoding"))

    @property
    def idempotent(self) -> bool:
        return self.head.method in _IDEMPOTENT

    @property
    def legacy(self) -> bool:
        return self.head.http_version == b"1.0"

    @property
    def keep_alive(self) -> bool:
        options = _tokens(self.head, b"connection") | _tokens(self.head, b"proxy-connection")
        return not self.legacy and b"close" not in options

    @property
    def credentials(self) -> tuple[bytes, bytes] | None:
        scheme, _, encoded = field(self.head, b"proxy-authorization").partition(b" ")
        try:
            user, colon, password = base64.b64decode(encoded.strip(), validate=True).partition(b":")
        except ValueError:
            return None
        return (user, password) if colon and scheme.lower() == b"basic" else None

    @property
    def forwards_left(self) -> int | None:
        """How many proxies may still pass it on, if it says (RFC 9110, 7.6.2)."""
        if self.head.method not in (b"OPTIONS", b"TRACE"):
            return None
        digits = field(self.head, b"max-forwards")
        return min(int(digits.lstrip(b"0")[:11] or 0), MAX_FORWARDS) if digits.isdigit() else None

    def for_origin(self) -> h11.Request:
        headers, replaced = [(b"Host", self.authority)], {b"host"}
        if left := self.forwards_left:
            headers.append((b"Max-Forwards", b"%d" % (left - 1)))
            replaced.add(b"max-forwards")
        if self.legacy:  # it means nothing in HTTP/1.0, and would in the request that we send
            replaced.add(b"expect")
        headers += [pair for pair in end_to_end(self.head) if pair[0].lower() not in replaced]
        asks_upgrade = b"upgrade" in _tokens(self.head, b"connection")
        if asks_upgrade and not self.legacy and not self.has_body:
            headers += upgrade_headers(self.head)
        return h11.Request(method=self.head.method, target=self.path, headers=headers)


Message = h11.Request | h11.Response | h11.InformationalResponse | h11.EndOfMessage


def field(message: Message, name: bytes) -> bytes:
    return b", ".join(value for key, value in message.headers if key == name and value)


def _tokens(message: Message, name: bytes) -> set[bytes]:
    return {token.strip() for token in field(message, name).lower().split(b",")}


def end_to_end(message: Message, head: Message | None = None) -> Headers:
    """The fields to pass on. Trailers obey the `Connection` of their `head`.

    That cannot strip the fields that say where the body ends.
    """
    dropped = _HOP_BY_HOP | (_tokens(head or message, b"connection") - _FRAMING)
    if isinstance(message, h11.EndOfMessage):
        dropped |= _FRAMING | {b"host"}
    elif field(message, b"transfer-encoding"):
        dropped |= {b"content-length"}
    return [pair for pair in message.headers.raw_items() if pair[0].lower() not in dropped]


def upgrade_headers(message: Message) -> Headers:
    protocols = field(message, b"upgrade")
    return [(b"Connection", b"Upgrade"), (b"Upgrade", protocols)] if protocols else []


def parse_request(data: bytes) -> tuple[int, Request] | None:
    """The length and meaning of the request head at the start of `data`, once it is whole."""
    start = len(data) - len(data.lstrip(b"\r\n"))
    if start < len(data) and not 0x20 < data[start] < 0x7F:
        raise BadRequest(
            "This is the plain HTTP proxy port, not SOCKS or TLS. Use http:// or proxy.socks_port."
        )
    end = _END_OF_HEAD.search(data, start, MAX_HEAD_BYTES)
    if end is not None:
        return end.end(), _interpret(data[start : end.end()])
    if len(data) >= MAX_HEAD_BYTES:
        if data.find(b"\n", start, MAX_HEAD_BYTES) < 0:
            raise BadRequest(f"The request's URL is longer than {MAX_HEAD_BYTES} bytes.", 414)
        raise BadRequest(f"The request's head is longer than {MAX_HEAD_BYTES} bytes.", 431)
    return None


def _interpret(text: bytes) -> Request:
    if _FOLDED_LINE.search(text):
        raise BadRequest("A header is folded over several lines.")
    if b"\nhost:" not in text.lower():
        # h11 insists on one. Simple clients leave it out, and only the target counts anyway.
        text = text.replace(b"\n", b"\nHost:\r\n", 1)
    parser = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
    parser.receive_data(text)
    try:
        head = parser.next_event()
    except h11.RemoteProtocolError as error:
        cause = str(error).partition(":")[0]  # the rest quotes a line, which may hold a secret
        raise BadRequest(f"Malformed request: {cause}.", error.error_status_hint) from None
    assert isinstance(head, h11.Request)
    if not head.http_version.startswith(b"1."):
        raise BadRequest("Only HTTP/1.0 and HTTP/1.1 are spoken here.", 505)
    if field(head, b"transfer-encoding") and (
        field(head, b"content-length") or head.http_version == b"1.0"
    ):
        raise BadRequest("Transfer-Encoding cannot go with Content-Length or HTTP/1.0.")
    if head.method == b"CONNECT":
        return Request(head, parser, *_endpoint(head.target, None), head.target, b"")
    url = _URL.fullmatch(head.target)
    if url is None:
        raise BadRequest("This is a proxy: ask for a whole http:// URL, or CONNECT for the rest.")
    authority, path = url.groups()
    if not path.startswith(b"/"):
        path = b"*" if not path and head.method == b"OPTIONS" else b"/" + path
    return Request(head, parser, *_endpoint(authority, 80), authority, path)


def _endpoint(authority: bytes, default_port: int | None) -> tuple[str, int]:
    match = _AUTHORITY.fullmatch(authority)
    if match is None:
        raise BadRequest("The destination is not HOST:PORT.")
    port = int(match[2]) if match[2] else default_port
    if not port or port > 65535:
        raise BadRequest("The destination needs a port from 1 to 65535.")
    try:
        return canonical_host(match[1]), port
    except ValueError as error:
        raise BadRequest(f"Invalid host: {error}") from None


def error_response(
    status: int, reason: str, request: Request | None = None, *, close: bool = True
) -> bytes:
    body = f"Turnout: {printable(reason)}\n".encode()
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        "Content-Type: text/plain; charset=utf-8",
        "X-Content-Type-Options: nosniff",
        "Cache-Control: no-store",
        f"Content-Length: {len(body)}",
    ]
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        lines.append('Proxy-Authenticate: Basic realm="Turnout", charset="UTF-8"')
    if close:
        lines.append("Connection: close")
    if request is not None and request.head.method == b"HEAD":
        body = b""
    return "\r\n".join([*lines, "", ""]).encode() + body
