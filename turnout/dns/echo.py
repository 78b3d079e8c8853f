"""Times one query through a node, on a connection of its own."""

import asyncio
import functools
import time
from collections.abc import Sequence
from typing import Final

from turnout.config.model import DnsServer
from turnout.core.protocols import Dialer, Refusal, Refused
from turnout.core.text import printable
from turnout.dns import wire
from turnout.dns.plain_client import PlainClient
from turnout.dns.selection import show_server
from turnout.dns.stream_client import Bootstrap, StreamClient, tls_context

NAME: Final = "health.invalid"  # any reply will do, and a resolver needs nobody's help for this one
HEAD_START_SECONDS: Final = 0.4  # before the next way is tried as well

_tls_context = functools.cache(tls_context)


async def time_query(dialer: Dialer, servers: Sequence[DnsServer], bootstrap: Bootstrap) -> float:
    """The seconds that the first reply took. The caller sets the deadline."""
    # Some nodes drop UDP without a word, so a plain server is tried over TCP too.
    ways = [(server, True) for server in servers if server.scheme == "udp"]
    ways += [(server, False) for server in servers]
    ways.sort(key=lambda way: servers.index(way[0]))
    attempts: list[asyncio.Task[float | Refused]] = []
    try:
        while ways or not all(attempt.done() for attempt in attempts):
            if ways:
                attempts.append(asyncio.create_task(_attempt(dialer, *ways.pop(0), bootstrap)))
            done, _ = await asyncio.wait(
                [attempt for attempt in attempts if not attempt.done()],
                timeout=HEAD_START_SECONDS if ways else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for attempt in done:
                if not isinstance(outcome := attempt.result(), Refused):
                    return outcome
                if outcome.refusal is Refusal.NODE_DOWN:
                    raise outcome
        failure = attempts[0].result()
        assert isinstance(failure, Refused)
        raise failure
    finally:
        for attempt in attempts:
            attempt.cancel()


async def _attempt(
    dialer: Dialer, server: DnsServer, by_udp: bool, bootstrap: Bootstrap
) -> float | Refused:
    tls = _tls_context(server.scheme) if server.scheme in ("tls", "https") else None
    stream = StreamClient(server, tls, bootstrap)
    client = PlainClient(server, stream, share_port=False) if by_udp else stream
    started = time.perf_counter()
    try:
        await client.exchange(dialer, wire.upstream_query(wire.own_query(NAME, wire.A)))
    except (Refused, OSError, ValueError) as error:
        refusal = error.refusal if isinstance(error, Refused) else Refusal.HOST_UNREACHABLE
        if isinstance(error, Refused) and refusal is Refusal.NODE_DOWN:
            return error
        cause = printable(str(error)) or type(error).__name__
        return Refused(refusal, f"DNS server {show_server(server)}: {cause}")
    else:
        return time.perf_counter() - started
    finally:
        client.close()
