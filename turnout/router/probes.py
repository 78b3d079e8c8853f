"""Measures nodes end to end, for groups and for `node test`."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final

from turnout.config.groups import web_url
from turnout.config.loader import no_such
from turnout.config.model import Config, DnsServer
from turnout.config.urls import parse_url
from turnout.control.messages import NodeTest, NodeTestRequest
from turnout.core.classifier import Classifier
from turnout.core.errors import BadInput
from turnout.core.protocols import Dialer, NameRoute, Refusal, Refused
from turnout.core.text import printable
from turnout.dns import wire
from turnout.dns.plain_client import PlainClient
from turnout.dns.resolver import NameResolver
from turnout.dns.selection import show_server
from turnout.dns.stream_client import Bootstrap, StreamClient, tls_context
from turnout.router.snapshot import Snapshot
from turnout.router.standalone import Standalone
from turnout.upstream.http_probe import time_request

TEST_TIMEOUT: Final = 5.0
MAX_PARALLEL_TESTS: Final = 32

NAME: Final = "health.invalid"  # any reply will do, and a resolver needs nobody's help for this one
HEAD_START_SECONDS: Final = 0.4  # before the next way is tried as well

_tls_context = functools.cache(tls_context)


class Prober:
    def __init__(self, dialers: Callable[[str], Dialer], resolver: NameResolver) -> None:
        self._dialers, self._resolver = dialers, resolver
        self._room = asyncio.Semaphore(MAX_PARALLEL_TESTS)
        self.latencies_ms: dict[str, float] = {}  # of each node whose last probe worked
        self.passes = Counter[str]()

    async def measure(self, node: str, url: str | None, timeout: float) -> float:
        """In seconds. Without a URL, it asks the resolver that the node's traffic uses."""
        dialer = self._dialers(node)
        try:
            try:
                async with asyncio.timeout(timeout):
                    seconds = await (self._request(dialer, url) if url else self._query(dialer))
            except TimeoutError:
                asked = "the URL" if url else "its DNS server"
                cause = f"no answer from {asked} within {timeout:.3g} s"
                raise Refused(Refusal.TIMED_OUT, cause) from None
        except Refused:
            self.latencies_ms.pop(node, None)
            dialer.suspect()
            raise
        self.latencies_ms[node] = round(seconds * 1000, 2)
        self.passes[node] += 1
        return seconds

    async def test(self, config: Config, request: NodeTestRequest) -> list[NodeTest]:
        async def one(node: str, url: str | None) -> NodeTest:
            try:
                async with self._room:
                    seconds = await self.measure(node, url, TEST_TIMEOUT)
            except Refused as refused:
                return NodeTest(name=node, ok=False, problem=str(refused))
            return NodeTest(name=node, ok=True, latency_ms=round(seconds * 1000, 2))

        urls = nodes_to_test(config, request)
        return await asyncio.gather(*(one(node, url) for node, url in urls.items()))

    async def _query(self, dialer: Dialer) -> float:
        servers = self._resolver.servers_through(dialer.name)
        return await time_query(dialer, servers, self._resolver.bootstrap)

    async def _request(self, dialer: Dialer, url: str) -> float:
        place = parse_url(url)
        hosts: Sequence[str] = [place.host]
        if not dialer.takes_names:
            hosts = await self._resolver.addresses(place.host, NameRoute(dialer.name, claimed=True))
        return await time_request(dialer, place, hosts)


def nodes_to_test(config: Config, request: NodeTestRequest) -> dict[str, str | None]:
    """Each node, with the URL to ask. A group stands for its members."""
    try:
        given = None if request.url is None else web_url(request.url)
    except ValueError as error:
        raise BadInput(f"the URL to test {error}") from None
    if request.group is not None:
        if request.group not in config.groups:
            raise BadInput(no_such("group", request.group, config.groups))
        given = given or config.groups[request.group].url
    urls: dict[str, str | None] = {}
    for name in request.names or config.nodes:
        if group := config.groups.get(name):
            urls |= dict.fromkeys(group.nodes, given or group.url or config.probe)
        elif name in config.nodes:
            urls[name] = given or config.probe
        else:
            raise BadInput(no_such("node", name, [*config.nodes, *config.groups]))
    return urls


async def probe_without_daemon(config: Config, request: NodeTestRequest) -> list[NodeTest]:
    """Starts the nodes concerned, for as long as their tests take."""
    nodes = nodes_to_test(config, request)
    parts = Standalone(Snapshot(config, Classifier((), "exclusive", {})))
    try:
        await parts.start_all(nodes)
        return await Prober(parts.upstreams.dialer, parts.resolver).test(config, request)
    finally:
        await parts.close()


async def time_query(dialer: Dialer, servers: Sequence[DnsServer], bootstrap: Bootstrap) -> float:
    """Times one DNS query through a node, on a connection of its own.

    The seconds that the first reply took. The caller sets the deadline.
    """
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
