"""Downloads one URL through the caller's dialer. No message holds a URL's path or password."""

import asyncio
import base64
import gzip
import io
import ssl
import zlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import unquote, urljoin

from turnout import __version__
from turnout.config.urls import Url, parse_url
from turnout.core.errors import Failure, describe_errno
from turnout.core.private import is_private_host
from turnout.core.protocols import Refused, Stream
from turnout.core.text import printable
from turnout.storage.downloads import Validators

MAX_REDIRECTS = 5
MAX_SECONDS = 600.0
MAX_SILENT_SECONDS = 30.0
MAX_VALIDATOR_LENGTH = 256
_REDIRECTS = (301, 302, 303, 307, 308)
_GZIP_MAGIC = b"\x1f\x8b"
_CUT_SHORT = "the download was cut short"

Progress = Callable[[int, int | None], None]  # bytes so far, and in all if the server says


class Connect(Protocol):
    def __call__(self, host: str, port: int, /, *, public_only: bool = False) -> Awaitable[Stream]:
        """Dials a host. With `public_only`, refuses a name that has a private address."""


class DownloadError(Failure):
    def __init__(
        self, message: str, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(printable(message))
        self.status, self.headers = status, headers or {}


class Download(NamedTuple):
    body: bytes | None  # None: unchanged since `validators` were given
    validators: Validators
    may_be_cut: bool = False  # only the end of the connection marked the end of the body
    headers: Mapping[str, str] = {}  # with names in lower case


async def download(
    url: str,
    connect: Connect,
    *,
    validators: Validators | None = None,
    limit: int,
    progress: Progress | None = None,
    agent: str = f"turnout/{__version__}",
    secret_headers: Mapping[str, str] | None = None,
) -> Download:
    """`limit` bounds the body both as sent and unpacked. Raises only `DownloadError`.

    `secret_headers` do not follow a redirect to another server.
    """
    try:
        place = parse_url(url)
    except ValueError as error:
        raise DownloadError(f"the URL {error}") from None
    given, was_outside, validators = place, False, validators or Validators()
    try:
        async with asyncio.timeout(MAX_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                is_strange = was_outside and place.host != given.host
                dial = partial(connect, public_only=True) if is_strange else connect
                sent = _headers(place, validators, agent)
                if secret_headers and _is_same_server(given, place):
                    sent |= secret_headers
                answer = await _get(place, dial, sent, validators, limit, progress)
                if isinstance(answer, Download):
                    return answer
                was_outside |= not is_inside(place.host)
                place = _redirected(place, answer)
        cause = f"more than {MAX_REDIRECTS} redirects"
    except DownloadError as error:
        raise DownloadError(f"{place.authority}: {error}", error.status, error.headers) from None
    except (Refused, Failure) as refused:  # the latter: the route's engine cannot start
        cause = str(refused)
    except TimeoutError:
        cause = "timed out"
    except ssl.SSLCertVerificationError as error:
        cause = f"its certificate cannot be trusted: {error.verify_message}"
    except ssl.SSLError as error:
        cause = f"TLS failed: {error.reason}"
    except OSError as error:
        cause = describe_errno(error.errno) if error.errno else "the connection was lost"
    raise DownloadError(f"{place.authority}: {cause}")


def _redirected(old: Url, location: str) -> Url:
    try:
        new = parse_url(urljoin(f"{old.scheme}://{old.authority}{old.target}", location))
    except ValueError:
        raise DownloadError("it redirects to something that is no http or https URL") from None
    if (old.scheme, new.scheme) == ("https", "http"):
        raise DownloadError("it redirects from https to http")
    if is_inside(new.host) and not is_inside(old.host):
        raise DownloadError("it redirects to a private address")
    same_origin = (old.scheme, old.authority) == (new.scheme, new.authority)
    return new._replace(login=old.login) if same_origin and not new.login else new


def _is_same_server(given: Url, place: Url) -> bool:
    """Also after the usual step from http to https, where neither names a port."""
    return given.authority == place.authority


def is_inside(host: str) -> bool:
    """Whether a name or an address is this machine or its private networks."""
    return is_private_host(host) or host in ("0.0.0.0", "::")  # those two connect to loopback


async def _get(
    place: Url,
    connect: Connect,
    sent: Mapping[str, str],
    validators: Validators,
    limit: int,
    progress: Progress | None,
) -> Download | str:
    """The answer, or where it redirects to."""
    from turnout.upstream import http_client  # loaded on first use, to save idle memory

    tls = await asyncio.to_thread(ssl.create_default_context) if place.scheme == "https" else None
    async with asyncio.timeout(MAX_SILENT_SECONDS):
        stream = await connect(place.host, place.port)
    if stream.unread:
        stream.socket.close()
        raise DownloadError("it spoke first, so it is no web server")
    asking = http_client.get(place, stream, tls, sent, MAX_SILENT_SECONDS)
    received: bytearray | None = None  # until the body starts
    try:
        async with asking as response:
            headers = {k.decode().lower(): v.decode(errors="replace") for k, v in response.headers}
            if response.status in _REDIRECTS and "location" in headers:
                return headers["location"]
            if response.status == HTTPStatus.NOT_MODIFIED and validators != Validators():
                return Download(None, validators)
            if response.status != HTTPStatus.OK:
                cause = f"it answered {_status(response.status)}"
                raise DownloadError(cause, response.status, headers)
            total = int(headers["content-length"]) if "content-length" in headers else None
            received = bytearray()
            _check_size(total or 0, limit)
            async for piece in response.aiter_stream():
                received += piece
                if progress:
                    progress(len(received), total)
                _check_size(len(received), limit)
    except (http_client.BadReply, ConnectionError, ssl.SSLError) as error:
        if received is not None:
            raise DownloadError(f"{_CUT_SHORT} after {len(received):,} bytes") from None
        if isinstance(error, http_client.BadReply):
            raise DownloadError("no valid HTTP answer") from None
        raise
    body = bytes(received)
    del received  # a list can be large, and unpacking makes another copy
    is_framed = total is not None or "transfer-encoding" in headers or body.startswith(_GZIP_MAGIC)
    body = await asyncio.to_thread(_unpack, body, headers.get("content-encoding", ""), limit)
    validators = Validators(_echo(headers, "etag"), _echo(headers, "last-modified"))
    return Download(body, validators, may_be_cut=not is_framed, headers=headers)


def _headers(place: Url, validators: Validators, agent: str) -> dict[str, str]:
    login = base64.b64encode(unquote(place.login).encode()).decode()
    return {
        "User-Agent": agent,
        "Accept": "*/*",
        "Accept-Encoding": "gzip",
        "Authorization": login and f"Basic {login}",
        "If-None-Match": validators.etag,
        "If-Modified-Since": validators.modified,
    }


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise DownloadError(f"larger than the limit of {limit:,} bytes")


def _unpack(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("gzip", "x-gzip"):
        body = _gunzip(body, limit)
    elif encoding not in ("", "identity"):
        raise DownloadError("it used a compression that was not asked for")
    return _gunzip(body, limit) if body.startswith(_GZIP_MAGIC) else body  # a .gz file


def _gunzip(packed: bytes, limit: int) -> bytes:
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limit + 1)
    except EOFError:
        raise DownloadError(_CUT_SHORT) from None
    except (OSError, zlib.error):
        raise DownloadError("its gzip data is damaged") from None
    if len(body) > limit:
        raise DownloadError(f"larger than the limit of {limit:,} bytes when unpacked")
    return body


def _echo(headers: dict[str, str], name: str) -> str:
    """A header's value, if it is fit to be sent back."""
    value = headers.get(name, "")
    is_fit = value.isascii() and value.isprintable() and len(value) <= MAX_VALIDATOR_LENGTH
    return value if is_fit else ""


def _status(code: int) -> str:
    """The server's own phrase could echo the URL."""
    return f"{code} {next((known.phrase for known in HTTPStatus if known == code), '')}".strip()
