"""Times one HTTP request through a node, up to the reply's first line."""

import asyncio
import functools
import re
import ssl
import time
from collections.abc import Sequence
from urllib.parse import SplitResult, quote

from turnout.core.addresses import show_endpoint
from turnout.core.protocols import Dialer, Refusal, Refused
from turnout.core.text import printable

_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_SERVER_ERROR = 500  # what a proxy or a CDN on the way answers in the site's stead

_tls_context = functools.cache(ssl.create_default_context)


async def time_request(dialer: Dialer, url: SplitResult, name: str, hosts: Sequence[str]) -> float:
    """`name` is the URL's host in ASCII. The caller sets the deadline."""
    secure = url.scheme == "https"
    tls, usual_port = (_tls_context(), 443) if secure else (None, 80)
    authority = show_endpoint(name, url.port or usual_port).removesuffix(f":{usual_port}")
    target = quote(f"{url.path or '/'}?{url.query}".removesuffix("?"), safe="%/?=&:;,+@!$'()*")
    request = f"GET {target} HTTP/1.1\r\nHost: {authority}\r\nConnection: close\r\n\r\n"
    started = time.perf_counter()
    stream = await dialer.connect(hosts, url.port or usual_port)
    try:
        reader, writer = await asyncio.open_connection(
            sock=stream.socket, ssl=tls, server_hostname=name if secure else None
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
