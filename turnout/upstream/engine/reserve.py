"""The nodes that nothing has used yet. They are not probed, and at first not even looked up."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final

from turnout.core.addresses import as_address
from turnout.core.protocols import Refused
from turnout.nodes.model import EngineNode, Node
from turnout.upstream.engine.child import Target
from turnout.upstream.health import FIRST_PROBE_WAIT, Bootstrap, look_up

MAX_LOOK_UPS: Final = 32  # at a time


class Reserve:
    """Once one is used, all are looked up and join the next child.

    Otherwise trying a subscription's nodes in turn would start a child for each.
    """

    def __init__(self, bootstrap: Bootstrap, on_surveyed: Callable[[], None]) -> None:
        self._bootstrap, self._on_surveyed = bootstrap, on_surveyed
        self.nodes: dict[str, Node] = {}
        self._addresses: dict[str, str | None] = {}  # by host, of those that were asked about
        self._in_demand = False
        self._survey: asyncio.Task[None] | None = None
        self._patience: asyncio.TimerHandle | None = None
        self.quiet = asyncio.Event()  # no survey is under way that is worth waiting for
        self.quiet.set()

    def hold(self, nodes: dict[str, Node]) -> None:
        self.nodes, hosts = nodes, {n.host for n in nodes.values() if isinstance(n, EngineNode)}
        self._addresses = {h: found for h, found in self._addresses.items() if h in hosts}

    def take(self, name: str) -> Node:
        self._in_demand = True
        hosts = {node.host for node in self.nodes.values() if isinstance(node, EngineNode)}
        names = {host for host in hosts - self._addresses.keys() if not as_address(host)}
        if names and (self._survey is None or self._survey.done()):
            self.quiet.clear()
            self._patience = asyncio.get_running_loop().call_later(FIRST_PROBE_WAIT, self._release)
            self._survey = asyncio.create_task(self._look_up_all(iter(names)))
        return self.nodes.pop(name)

    def address_of(self, host: str) -> str | None:
        return as_address(host) or self._addresses.get(host)

    def targets(self) -> Iterator[Target]:
        for node in self.nodes.values() if self._in_demand else ():
            if isinstance(node, EngineNode) and (address := self.address_of(node.host)):
                yield Target(node, address)

    async def close(self) -> None:
        if self._survey and self._patience:
            self._patience.cancel()
            self._survey.cancel()
            await asyncio.wait([self._survey])
        self.quiet.set()

    async def _look_up_all(self, hosts: Iterator[str]) -> None:
        async def work() -> None:
            for host in hosts:
                self._addresses[host] = None
                with suppress(Refused):
                    self._addresses[host] = (await look_up(host, self._bootstrap))[0]

        await asyncio.gather(*(work() for _ in range(MAX_LOOK_UPS)))
        self._release()

    def _release(self) -> None:
        if self._patience:
            self._patience.cancel()
        self.quiet.set()
        self._on_surveyed()
