"""Keeps a supervisor for each engine, and the unused nodes that their children may also carry."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Final

from turnout.core.addresses import as_address
from turnout.core.errors import Failure
from turnout.core.protocols import Refused
from turnout.engines.common import ChildUser, Json
from turnout.nodes.model import EngineNode, Node
from turnout.upstream.engine.child import Engine, Target
from turnout.upstream.engine.installed import ENGINES, engine_for, shortcoming_of
from turnout.upstream.engine.supervisor import EngineSupervisor
from turnout.upstream.health import FIRST_PROBE_WAIT, Bootstrap, look_up

MAX_LOOK_UPS: Final = 32  # at a time


class Reserve:
    """The nodes that nothing has used yet. They are not probed, and at first not even looked up.

    Once one is used, all are looked up and join the next child.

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


class EnginePool:
    """`on_changed` is called when an engine is no longer the one that its nodes chose."""

    def __init__(
        self,
        mark: int | None,
        bootstrap: Bootstrap,
        wanted: Callable[[Engine], set[Target]],
        on_changed: Callable[[], None],
    ) -> None:
        self._mark, self._wanted, self._on_changed = mark, wanted, on_changed
        self.reserve = Reserve(bootstrap, self.refresh)
        self._supervisors = {engine: self._supervise(engine) for engine in ENGINES}
        self._engines: dict[Target, Engine | None] = {}  # of the reserve; choosing one is slow

    def __getitem__(self, engine: Engine) -> EngineSupervisor:
        return self._supervisors[engine]

    def refresh(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.refresh()

    async def choose_again(self) -> None:
        """The engines may have changed. It takes a thread, as the reserve may hold thousands."""
        targets = list(self.reserve.targets())
        self._engines = await asyncio.to_thread(lambda: {t: _engine_or_none(t) for t in targets})

    async def admit(self, engine: Engine, target: Target) -> None:
        """Waits for a child that serves a new target, or for the reason why there is none."""
        await self.reserve.quiet.wait()
        if not self[engine].problem(target):
            self[engine].refresh()
        await self[engine].settled()

    async def settled(self) -> None:
        for supervisor in self._supervisors.values():
            await supervisor.settled()

    async def close(self) -> None:
        await self.reserve.close()
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors.values()))

    def _supervise(self, engine: Engine) -> EngineSupervisor:
        """Each start checks the program again, since it may have been replaced or removed."""

        def command() -> list[str]:
            try:
                return engine.command()
            except Failure:
                self._on_changed()
                raise

        def child_config(users: Sequence[ChildUser], port: int, mark: int | None) -> Json:
            for user in users:
                if reason := shortcoming_of(engine, user.node, wait=0):
                    self._on_changed()
                    raise Failure(reason)
            return engine.child_config(users, port, mark)

        checked = replace(engine, command=command, child_config=child_config)
        return EngineSupervisor(
            checked, self._mark, lambda _: self._wanted(engine), lambda _: self._spare(engine)
        )

    def _spare(self, engine: Engine) -> set[Target]:
        known, self._engines = self._engines, {}
        for target in self.reserve.targets():
            self._engines[target] = known[target] if target in known else _engine_or_none(target)
        return {target for target, chosen in self._engines.items() if chosen is engine}


def _engine_or_none(target: Target) -> Engine | None:
    try:
        return engine_for(target.node, target.address, wait=0)
    except Failure:
        return None
