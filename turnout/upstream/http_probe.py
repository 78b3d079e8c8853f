"""Times one HTTP request through a node, up to the reply's first line."""

import asyncio
import functools
import re
import ssl
import time
from collections.abc import Sequence

from turnout.config.urls import Url
from turnout.core.protocols import Dialer, Refusal, Refused
from turnout.core.text import printable

_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_SERVER_ERROR = 500  # what a proxy or a CDN on the way answers in the site's stead

_tls_context = functools.cache(ssl.create_default_context)


async def time_request(dialer: Dialer, url: Url, hosts: Sequence[str]) -> float:
    """The caller sets the deadline."""
    tls, authority = _tls_context() if url.scheme == "https" else None, url.authority
    request = f"GET {url.target} HTTP/1.1\r\nHost: {authority}\r\nConnection: close\r\n\r\n"
    started = time.perf_counter()
    stream = await dialer.connect(hosts, url.port)
    try:
        reader, writer = await asyncio.open_connection(
            sock=stream.socket, ssl=tls, server_hostname=url.host if tls else None
        )
        try:
            writer.write(request.encode())
            line = stream.unread + await reader.readline()
        finally:
            writer.transport.abort()
    except ssl.SSLCertVerificationError as error:
        raise _failed(authority, f"bad certificate: {error.verify_message}") from None
    except (OSError, ValueError):
        line = b""
    if not (status := _STATUS.match(line)):
        raise _failed(authority, "its reply is not HTTP" if line else "closed with no reply")
    if int(status[1]) >= _SERVER_ERROR:
        raise _failed(authority, f"HTTP status {int(status[1])}")
    return time.perf_counter() - started


def _failed(authority: str, cause: str) -> Refused:
    return Refused(Refusal.HOST_UNREACHABLE, printable(f"{authority}: {cause}"))
