"""What all UDP associations share: their limits, their idle timer and what was sniffed."""

import asyncio
from collections.abc import Collection
from typing import Protocol

from turnout.core.addresses import Endpoint
from turnout.core.app_protocols import datagram_protocol
from turnout.core.facts import AppProtocol
from turnout.router.flow import Flow
from turnout.router.shares import FairCache, Shares, Shortages

SWEEP_INTERVAL = 30.0
IDLE_SWEEPS = 10  # five minutes, as RFC 4787 recommends
MAX_OPENING = 16_384  # destinations that wait for a verdict or a link, over all sockets
MAX_ALL_HELD_BYTES = 32 << 20
MAX_SNIFFED_NAMES = 8192


class Member(Protocol):
    """An `Association`, as the registry sees it."""

    def sweep(self) -> None: ...

    def forget_refusals(self) -> None: ...

    def close_links_of(self, nodes: Collection[str]) -> None: ...

    def close(self) -> None: ...


class Associations:
    """Every open association, swept for idle destinations by one timer."""

    def __init__(self, shortages: Shortages) -> None:
        self.opening = Shares("UDP flows being opened", MAX_OPENING, shortages)
        self.held = Shares("bytes of waiting datagrams", MAX_ALL_HELD_BYTES, shortages)
        self._open: set[Member] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._sniffed: FairCache[tuple[Endpoint, str, int], str] = FairCache(MAX_SNIFFED_NAMES)
        self._protocols: FairCache[tuple[Endpoint, str, int], AppProtocol] = FairCache(
            MAX_SNIFFED_NAMES
        )

    def add(self, association: Member) -> None:
        self._open.add(association)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_INTERVAL, self.sweep)

    def discard(self, association: Member) -> None:
        self._open.discard(association)

    def sweep(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(SWEEP_INTERVAL, self.sweep) if self._open else None
        for association in list(self._open):
            association.sweep()

    def forget_refusals(self) -> None:
        for association in list(self._open):
            association.forget_refusals()

    def close_links_of(self, nodes: Collection[str]) -> None:
        for association in list(self._open):
            association.close_links_of(nodes)

    def name_of(self, flow: Flow, sniffed: str | None) -> str | None:
        """The name just sniffed, or else the last one between the same two ports.

        QUIC says its name once, and goes on sending after a reload or a node's death has ended
        its flow. Judged without the name, the rest of it could go direct.
        """
        key = flow.client, flow.host, flow.port
        earlier = self._sniffed.pop(flow.client[0], key)
        if name := sniffed or earlier:
            self._sniffed.put(flow.client[0], key, name)
        return name

    def protocol_of(self, flow: Flow, first: bytes) -> AppProtocol | None:
        """What the first datagram shows, or else the last protocol between the same two ports."""
        key = flow.client, flow.host, flow.port
        earlier = self._protocols.pop(flow.client[0], key)
        if protocol := datagram_protocol(first) or earlier:
            self._protocols.put(flow.client[0], key, protocol)
        return protocol

    def close(self) -> None:
        for association in list(self._open):
            association.close()
        if self._timer is not None:
            self._timer.cancel()
