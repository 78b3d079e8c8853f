"""Gets a query answered by one of several servers, and remembers which of them work."""

import asyncio
import contextlib
import logging
import secrets
import ssl
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from turnout.core.log_throttle import LogThrottle
from turnout.core.protocols import Refusal, Refused, Routes
from turnout.core.text import printable
from turnout.core.verdict import DIRECT
from turnout.dns import wire
from turnout.dns.cache import Entry
from turnout.dns.plain_client import PlainClient
from turnout.dns.selection import Target, is_private_server
from turnout.dns.stream_client import Bootstrap, StreamClient, tls_context

TIMEOUT_SECONDS: Final = 4.0  # under the five seconds that a stub resolver waits
HEAD_START_SECONDS: Final = 0.4  # before the next server is asked as well
DEMOTED_SECONDS: Final = 60.0
LOOP_SUSPECTED_SECONDS: Final = 1.2
LOOP_MEMORY_SECONDS: Final = 30.0
MAX_SERVERS: Final = 256

Digest = Callable[[bytes], Entry]

_log = logging.getLogger(__name__)
_LOOPS = "forwards its queries back to Turnout"


@dataclass(slots=True)
class _Peer:
    target: Target
    client: PlainClient | StreamClient
    demoted_until: float = 0.0
    probed_until: float = 0.0
    looping_until: float = 0.0
    attempts: set[asyncio.Task[Entry]] = field(default_factory=set)

    def demote(self) -> None:
        self.demoted_until = time.monotonic() + DEMOTED_SECONDS


class Nameservers:
    def __init__(self, routes: Routes, bootstrap: Bootstrap) -> None:
        self._routes = routes
        self._bootstrap = bootstrap
        self._peers: dict[Target, _Peer] = {}
        self._tls: dict[str, ssl.SSLContext] = {}
        self._probes: dict[str, _Peer] = {}  # by the name that each asks for
        self._asking_here: Counter[str] = Counter()  # names that a server on loopback is asked
        self._tasks: set[asyncio.Task[Any]] = set()
        self._log_throttle = LogThrottle(_log)

    async def ask(self, targets: Sequence[Target], query: wire.Query, digest: Digest) -> Entry:
        """The first good answer. Raises `Refused`, but never with `NO_SUCH_NAME`."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        queue = [self._peer(target) for target in targets]
        queue.sort(key=lambda peer: peer.demoted_until > time.monotonic())
        running: dict[asyncio.Task[Entry], _Peer] = {}
        failures: list[Refused] = []
        try:
            while (queue or running) and (left := deadline - time.monotonic()) > 0:
                if queue:
                    peer = queue.pop(0)
                    attempt = self._track(asyncio.create_task(self._attempt(peer, query, digest)))
                    running[attempt] = peer
                    peer.attempts.add(attempt)
                    attempt.add_done_callback(peer.attempts.discard)
                done, _ = await asyncio.wait(
                    running,
                    timeout=min(left, HEAD_START_SECONDS) if queue else left,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for attempt, peer in list(running.items()):
                    if attempt not in done:
                        continue
                    if failure := _failure(attempt, peer):
                        failures.append(failure)
                        del running[attempt]
                        continue
                    self._promote(peer, list(running.values()))
                    return attempt.result()
            failures += [self._timed_out(peer) for peer in running.values()]
        finally:
            for attempt in running:
                attempt.cancel()
        raise Refused(failures[0].refusal, "; ".join(map(str, failures)))

    def is_asking_here(self, name: str) -> bool:
        return name in self._asking_here

    def is_own_probe(self, name: str) -> bool:
        """Takes note if `name` is a loop probe that has come back."""
        peer = self._probes.get(name)
        if peer is None:
            return False
        peer.looping_until = peer.probed_until
        for attempt in peer.attempts:
            attempt.cancel()
        message = f"DNS server {peer.target} {_LOOPS}, so it is not asked"
        self._log_throttle.report(peer.target, message, logging.ERROR)
        return True

    def drop(self, matches: Callable[[Target], bool]) -> None:
        for target in [target for target in self._peers if matches(target)]:
            self._peers.pop(target).client.close()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.drop(lambda _: True)

    def _track(self, task: asyncio.Task[Any]) -> asyncio.Task[Any]:
        self._tasks.add(task)
        task.add_done_callback(self._untrack)
        return task

    def _untrack(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # a loser's failure interests nobody

    def _peer(self, target: Target) -> _Peer:
        if peer := self._peers.get(target):
            return peer
        if len(self._peers) >= MAX_SERVERS:
            self._peers.pop(next(iter(self._peers))).client.close()
        server = target.server
        if server.scheme in ("tls", "https") and server.scheme not in self._tls:
            self._tls[server.scheme] = tls_context(server.scheme)
        stream = StreamClient(server, self._tls.get(server.scheme), self._bootstrap)
        peer = self._peers[target] = _Peer(target, stream)
        if server.scheme == "udp":
            peer.client = PlainClient(server, stream, share_port=target.route != DIRECT)
        return peer

    def _promote(self, winner: _Peer, in_order_asked: list[_Peer]) -> None:
        winner.demoted_until = 0.0
        for peer in in_order_asked[: in_order_asked.index(winner)]:
            peer.demote()
            message = f"DNS server {peer.target} is slow or down; asking {winner.target} first"
            self._log_throttle.report(peer.target, message)

    def _timed_out(self, peer: _Peer) -> Refused:
        peer.demote()
        with contextlib.suppress(Refused):
            self._routes.dialer(peer.target.route).suspect()
        return Refused(Refusal.TIMED_OUT, f"DNS server {peer.target}: no answer")

    async def _attempt(self, peer: _Peer, query: wire.Query, digest: Digest) -> Entry:
        if peer.looping_until > time.monotonic():
            raise ValueError(_LOOPS)
        dialer = self._routes.dialer(peer.target.route)
        loop = asyncio.get_running_loop()
        suspicion = loop.call_later(LOOP_SUSPECTED_SECONDS, self._suspect_loop, peer)
        server = peer.target.server
        is_here = peer.target.route == DIRECT and server.host.startswith(("127.", "::1"))
        if is_here:
            self._asking_here[query.name] += 1
        try:
            reply = await peer.client.exchange(dialer, wire.upstream_query(query))
            # It may predate EDNS. But an answer without the signatures asked for would look forged.
            if wire.flags_of(reply) & wire.RCODE == wire.FORMERR and not query.dnssec_ok:
                reply = await peer.client.exchange(dialer, wire.upstream_query(query, edns=False))
        except (Refused, OSError, ValueError) as error:
            peer.demote()
            self._log_throttle.report(peer.target, f"DNS server {peer.target}: {_cause(error)}")
            raise
        finally:
            suspicion.cancel()
            if is_here:
                self._asking_here[query.name] -= 1
                if not self._asking_here[query.name]:
                    del self._asking_here[query.name]
        return digest(reply)

    def _suspect_loop(self, peer: _Peer) -> None:
        """A nearby forwarder that is silent may be waiting for us. A random name finds out."""
        nearby = peer.target.route == DIRECT and is_private_server(peer.target.server)
        if nearby and peer.probed_until < time.monotonic():
            peer.probed_until = time.monotonic() + LOOP_MEMORY_SECONDS
            self._track(asyncio.create_task(self._probe(peer)))

    async def _probe(self, peer: _Peer) -> None:
        name = f"{secrets.token_hex(8)}.loop-check.example"
        self._probes[name] = peer
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                query = wire.upstream_query(wire.own_query(name, wire.TXT))
                await peer.client.exchange(self._routes.dialer(DIRECT), query)
        finally:
            del self._probes[name]


def _failure(attempt: asyncio.Task[Entry], peer: _Peer) -> Refused | None:
    error = ValueError(_LOOPS) if attempt.cancelled() else attempt.exception()
    if error is None:
        return None
    if not isinstance(error, Refused | OSError | ValueError):
        raise error
    refusal = Refusal.HOST_UNREACHABLE
    # The server's own name or port failing must not read as a fact about the name asked.
    if isinstance(error, Refused) and error.refusal not in (
        Refusal.NO_SUCH_NAME,
        Refusal.CONNECTION_REFUSED,
    ):
        refusal = error.refusal
    return Refused(refusal, f"DNS server {peer.target}: {_cause(error)}")


def _cause(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return printable(f"bad certificate: {error.verify_message}")
    return printable(str(error)) or type(error).__name__
