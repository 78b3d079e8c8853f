"""Where a WireGuard node's peers are, and whether they answer handshakes."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Final

from turnout.core.addresses import as_address, show_endpoint
from turnout.core.errors import Failure
from turnout.core.protocols import Refused
from turnout.nodes.wireguard import Peer, WireGuard
from turnout.upstream.health import RESOLVE_INTERVAL, Bootstrap, Health, look_up
from turnout.upstream.wireguard.device import Traffic

if TYPE_CHECKING:
    from turnout.upstream.wireguard.link_linux import Link

POLL_INTERVAL: Final = 1.0
HANDSHAKE_WAIT: Final = 2.0
HANDSHAKE_POLL_INTERVAL: Final = 0.01  # at first; it doubles
FAILURES_UNTIL_DOWN: Final = 2  # one lost packet is no outage
SILENCE: Final = 12.0  # a living peer acknowledges any data within 10 s
SUSPECT_SILENCE: Final = 2.0
KEEPALIVE_BYTES: Final = 32  # keepalives get no answer
PROBING_KEEPALIVE: Final = 25


class PeerState:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self._named = bool(peer.host) and as_address(peer.host) is None
        self.addresses = [peer.host] if peer.host and not self._named else []  # the best first
        self.resolved_at = -math.inf
        self.unresolved = f"{peer.host} has not been looked up yet"
        self.in_use: str | None = None
        self.failures = 0
        self.problem = None if peer.host else "it has no Endpoint and has not called yet"
        self.traffic = Traffic()
        self.unanswered_since: float | None = None

    async def locate(self, bootstrap: Bootstrap) -> None:
        """Keeps the old addresses when the look-up fails, and their order when it does not."""
        stale = time.monotonic() - self.resolved_at > RESOLVE_INTERVAL
        if not self._named or (self.addresses and not stale):
            return
        try:
            found = await look_up(self.peer.host, bootstrap)
        except Refused as refused:
            self.unresolved = str(refused)
        else:
            kept = [address for address in self.addresses if address in found]
            self.addresses = list(dict.fromkeys(kept + found))
        self.resolved_at = time.monotonic()

    def observe(self, traffic: Traffic) -> None:
        if traffic.received > self.traffic.received:
            self.failures, self.problem, self.unanswered_since = 0, None, None
        elif traffic.sent - self.traffic.sent > KEEPALIVE_BYTES:
            self.unanswered_since = self.unanswered_since or time.monotonic()
        self.traffic = traffic

    def needs_handshake(self, time_limit: float) -> bool:
        since = self.unanswered_since
        silent = since is not None and time.monotonic() - since > time_limit
        return silent or self.failures > 0 or self.in_use not in self.addresses

    def fail(self, problem: str) -> None:
        self.failures += 1
        if self.failures >= FAILURES_UNTIL_DOWN:
            self.problem = problem
        if self.in_use in self.addresses:  # the next attempt tries another
            self.addresses.sort(key=lambda address: address == self.in_use)


class PeerHealth(Health):
    def __init__(self, name: str, node: WireGuard, bootstrap: Bootstrap) -> None:
        self.peers = [PeerState(peer) for peer in node.peers]
        self._dialled = [state for state in self.peers if state.peer.host]
        self._bootstrap = bootstrap
        super().__init__(name, self._dialled[0].peer.host)

    def network_changed(self) -> None:
        for state in self._dialled:
            state.resolved_at = -math.inf
        super().network_changed()

    async def _locate(self, states: list[PeerState]) -> None:
        await asyncio.gather(*(state.locate(self._bootstrap) for state in states))


class AddressHealth(PeerHealth):
    """For a node inside an engine, which tells nothing of handshakes: it is up once located."""

    def __init__(
        self, name: str, node: WireGuard, bootstrap: Bootstrap, on_moved: Callable[[], None]
    ) -> None:
        super().__init__(name, node, bootstrap)
        self._on_moved = on_moved
        self.reachable: tuple[Peer, ...] = ()  # with addresses for hosts

    async def _watch(self) -> None:
        while True:
            self._doubt.clear()
            await self._locate(self._dialled)
            before = self.reachable
            self.reachable = tuple(
                replace(state.peer, host=state.addresses[0])
                for state in self._dialled
                if state.addresses
            )
            for state in self._dialled:
                state.problem = None if state.addresses else state.unresolved
            self._record(None if self.reachable else self._dialled[0].unresolved)
            if self.reachable != before:
                self._on_moved()
            await asyncio.sleep(POLL_INTERVAL)
            if len(self.reachable) == len(self._dialled):
                await self._doubt.wait()


class HandshakeHealth(PeerHealth):
    """Reads the device's counters. Only a new, silent or failing peer is sent a handshake."""

    def __init__(self, name: str, node: WireGuard, bootstrap: Bootstrap, link: "Link") -> None:
        super().__init__(name, node, bootstrap)
        self._link = link
        self._lookup: asyncio.Task[None] | None = None
        self.located.set()  # no engine needs to wait for it
        link.on_started = self.network_changed

    def stop(self) -> list[asyncio.Task[None]]:
        if self._lookup is None:
            return super().stop()
        self._lookup.cancel()
        return [*super().stop(), self._lookup]

    async def _watch(self) -> None:
        due = self._dialled
        while True:
            await self._link.running.wait()
            try:
                if due:
                    await self._shake_hands(due)
                else:
                    await asyncio.sleep(POLL_INTERVAL)
                    await self._observe()
            except Failure as error:
                await asyncio.sleep(POLL_INTERVAL)  # a device that died is reported by its link
                if self._link.running.is_set():
                    self._record(str(error))
                continue
            if not any(state.unanswered_since for state in self._dialled):
                self._doubt.clear()
            time_limit = SUSPECT_SILENCE if self._doubt.is_set() else SILENCE
            due = [state for state in self._dialled if state.needs_handshake(time_limit)]

    async def _shake_hands(self, due: list[PeerState]) -> None:
        # Known addresses are tried meanwhile, so that a slow resolver holds nothing up.
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.create_task(self._locate(due))
        if not all(state.addresses for state in due):
            await asyncio.wait([self._lookup], timeout=HANDSHAKE_WAIT)
        causes = [await self._call(state) for state in due]
        give_up, pause = time.monotonic() + HANDSHAKE_WAIT, HANDSHAKE_POLL_INTERVAL
        while not all(state.traffic.received for state in due) and time.monotonic() < give_up:
            await asyncio.sleep(min(pause, give_up - time.monotonic()))
            pause = min(2 * pause, POLL_INTERVAL / 4)
            await self._observe()
            if any(state.in_use not in (None, *state.addresses) for state in due):
                break  # the look-up says that it has moved
        for state, cause in zip(due, causes, strict=True):
            if state.traffic.received:
                await self._link.device.set_keepalive(state.peer)
            else:
                state.fail(cause)
        if all(state.problem for state in self.peers):
            self._record(self._dialled[0].problem)

    async def _call(self, state: PeerState) -> str:
        """Starts a handshake, and returns what to say if no answer comes."""
        peer, link = state.peer, self._link
        routes = ((address, link.path_mtu(address, peer.port)) for address in state.addresses)
        state.in_use = next((address for address, mtu in routes if mtu), None)
        if state.in_use is None:
            state.traffic = Traffic()
            await link.device.reset_peer(peer, None)
            return f"there is no route to {peer.host}" if state.addresses else state.unresolved
        paths = [link.path_mtu(s.in_use, s.peer.port) for s in self._dialled if s.in_use]
        with suppress(ValueError):  # the route went away just now
            await link.fit(min(filter(None, paths)))
        await link.device.reset_peer(replace(peer, keepalive=PROBING_KEEPALIVE), state.in_use)
        state.traffic = Traffic()
        endpoint = show_endpoint(state.in_use, peer.port)
        return f"no handshake with {endpoint}: it is down or blocked, or a key is wrong"

    async def _observe(self) -> None:
        traffic = await self._link.device.traffic()
        for state in self.peers:
            state.observe(traffic.get(state.peer.public_key, Traffic()))
        if any(state.traffic.received and not state.problem for state in self.peers):
            self._record(None)
