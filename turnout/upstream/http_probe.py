"""Times one HTTP request through a node, up to the end of the reply's head."""

import functools
import ssl
import time
from collections.abc import Sequence

from turnout.config.urls import Url
from turnout.core.protocols import Dialer, Refusal, Refused
from turnout.core.text import printable

_NO_REPLY = "closed with no reply"
_SERVER_ERROR = 500  # what a proxy or a CDN on the way answers in the site's stead

_tls_context = functools.cache(ssl.create_default_context)


async def time_request(dialer: Dialer, url: Url, hosts: Sequence[str]) -> float:
    """The caller sets the deadline."""
    from turnout.upstream import http_client  # loaded on first use, to save idle memory

    await http_client.warm_up()
    tls, authority = _tls_context() if url.scheme == "https" else None, url.authority
    started = time.perf_counter()
    stream = await dialer.connect(hosts, url.port)
    try:
        async with http_client.get(url, stream, tls, {}) as response:
            seconds = time.perf_counter() - started
    except ssl.SSLCertVerificationError as error:
        raise _failed(authority, f"bad certificate: {error.verify_message}") from None
    except http_client.BadReply as bad:
        raise _failed(authority, _NO_REPLY if bad.is_empty else "its reply is not HTTP") from None
    except (OSError, ValueError):
        raise _failed(authority, _NO_REPLY) from None
    if response.status >= _SERVER_ERROR:
        raise _failed(authority, f"HTTP status {response.status}")
    return seconds


def _failed(authority: str, cause: str) -> Refused:
    return Refused(Refusal.HOST_UNREACHABLE, printable(f"{authority}: {cause}"))
