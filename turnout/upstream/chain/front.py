"""Reaches a chained node's server through its front, and in no other way."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Final, Protocol

from turnout.core.addresses import as_address
from turnout.core.facts import Transport
from turnout.core.protocols import (
    DatagramLink,
    Dialer,
    NameRoute,
    Refusal,
    Refused,
    Resolver,
    Stream,
)
from turnout.upstream.node_dialer import NodeDialer

MAX_WAITING_DATAGRAMS: Final = 32


class Routes(Protocol):
    """The nodes and groups that may be fronts."""

    def dialer(self, route: str) -> Dialer: ...

    def front_problem(self, name: str) -> str | None: ...

    def suspect(self, node: str) -> None: ...

    async def recheck(self, route: str, host: str | None, node: str) -> None: ...

    async def revive(self, route: str) -> None: ...


@dataclass(slots=True)
class Front:
    """The node or group `name`. Its dialer is looked up for each use, since that may change."""

    name: str
    _routes: Routes = field(compare=False)
    _resolver: Resolver = field(compare=False)
    _is_asking: bool = field(default=False, compare=False)
    _way: tuple[str, ...] = field(default=(), compare=False)  # the nodes that it last led through
    _left_at: dict[str, float] = field(default_factory=dict, compare=False)  # by the wall clock

    def dialer(self) -> Dialer:
        with self._asking(), self._explaining():
            dialer = self._routes.dialer(self.name)
            way: tuple[str, ...] = (dialer.name,)
            if isinstance(dialer, Chained):
                dialer.front.dialer()  # refuses a circle
                way += dialer.front._way
            if way != self._way:
                self._left_at |= dict.fromkeys(self._way, time.time())
                self._left_at |= dict.fromkeys(way, math.inf)
                self._way = way
            return dialer

    def keep_only(self, nodes: Collection[str]) -> float | None:
        """Forgets the other nodes that it has led through. Returns until when it did, if ever."""
        gone = [self._left_at.pop(name) for name in list(self._left_at) if name not in nodes]
        self._way = tuple(name for name in self._way if name in nodes)
        return max(gone, default=None)

    def problem(self, host: str) -> str | None:
        """Why it carries nothing now. Asking about a working group does not count as using it."""
        try:
            with self._asking():
                in_doubt = self._routes.front_problem(self.name)
            if in_doubt:
                self.check(host, "tcp")
        except Refused as refused:
            return str(refused)
        return None

    def check(self, host: str, transport: Transport) -> None:
        dialer = self.dialer()
        with self._explaining():
            dialer.check(host, transport)

    async def confirm(self) -> None:
        """Brings the front's health up to date."""
        await self._routes.revive(self.name)
        if isinstance(dialer := self.dialer(), NodeDialer):
            await dialer.confirm()
            if dialer.problem():
                await self._routes.recheck(self.name, None, dialer.name)

    async def hosts(self, dialer: Dialer, host: str) -> Sequence[str]:
        """What to give `dialer` for `host`. A name is resolved by the front, or through it."""
        if dialer.takes_names or as_address(host):
            return [host]
        with self._explaining():
            return await self._resolver.addresses(host, NameRoute(dialer.name, claimed=True))

    async def connect(self, host: str, port: int) -> Stream:
        """When a group's member fails, the one that the group moves to is tried."""
        failed: set[str] = set()
        while True:
            dialer = self.dialer()
            try:
                hosts = await self.hosts(dialer, host)
                with self._explaining():
                    return await dialer.connect(hosts, port)
            except Refused as refused:
                if refused.refusal not in (Refusal.NODE_DOWN, Refusal.TIMED_OUT):
                    self._routes.suspect(dialer.name)
                    raise
                failed.add(dialer.name)
                await self._routes.recheck(self.name, None, dialer.name)
                if self.dialer().name in failed:
                    raise

    async def open_datagrams(
        self, dialer: Dialer, host: str, on_datagram: Callable[[bytes, int], None]
    ) -> tuple[DatagramLink, str]:
        """A link that hears only `host`, and what to address on it."""
        target = (await self.hosts(dialer, host))[0]
        address = as_address(target)

        def received(payload: bytes, sender: str, port: int) -> None:
            if address in (None, sender):
                on_datagram(payload, port)

        with self._explaining():
            dialer.check(target, "udp")
            return await dialer.open_datagrams(received), target

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """While a change is applied, new nodes and old groups can form a circle for a moment."""
        if self._is_asking:
            raise Refused(Refusal.NODE_DOWN, f"{self.name} is being changed")
        self._is_asking = True
        try:
            yield
        finally:
            self._is_asking = False

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Refused as refused:
            raise Refused(
                refused.refusal, f"it is reached through {self.name}: {refused}"
            ) from None


class Chained:
    """Marks the dialer of a node that has a front."""

    front: Front


def fronts_of(vias: Mapping[str, str], routes: Routes, resolver: Resolver) -> dict[str, Front]:
    return {name: Front(via, routes, resolver) for name, via in vias.items()}


class FrontLink:
    """Datagrams to one server. It moves with the front, as a phone moves between networks."""

    def __init__(
        self,
        front: Front,
        host: str,
        on_datagram: Callable[[bytes, int], None],
        on_refused: Callable[[], None],
    ) -> None:
        self._front, self._host = front, host
        self._on_datagram, self._on_refused = on_datagram, on_refused
        self._dialer: Dialer | None = None
        self._link: DatagramLink | None = None
        self._target = host
        self._opening: asyncio.Task[None] | None = None
        self._waiting: list[tuple[bytes, int]] = []

    def send(self, payload: bytes, port: int) -> None:
        try:
            dialer = self._front.dialer()
            if self._link and not self._link.closed and dialer is self._dialer:
                self._link.send(payload, self._target, port)
                return
        except Refused:
            self._on_refused()
            return
        if len(self._waiting) < MAX_WAITING_DATAGRAMS:
            self._waiting.append((payload, port))
        if self._opening is None or self._opening.done():
            self.close()
            self._opening = asyncio.create_task(self._open(dialer))

    def close(self) -> None:
        if self._opening:
            self._opening.cancel()
        if self._link:
            self._link.close()

    async def _open(self, dialer: Dialer) -> None:
        try:
            opened = await self._front.open_datagrams(dialer, self._host, self._on_datagram)
            (self._link, self._target), self._dialer = opened, dialer
            for payload, port in self._waiting:
                with suppress(Refused):  # too large, so lost as on any path
                    self._link.send(payload, self._target, port)
        except Refused:
            self._on_refused()
        finally:
            self._waiting.clear()
