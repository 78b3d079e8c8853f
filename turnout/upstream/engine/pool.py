"""A supervisor for each engine, and the reserve of nodes that their children may take along."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from turnout.core.errors import Failure
from turnout.engines.common import ChildUser, Json
from turnout.upstream.engine.child import Engine, Target
from turnout.upstream.engine.installed import ENGINES, engine_for, shortcoming_of
from turnout.upstream.engine.reserve import Reserve
from turnout.upstream.engine.supervisor import EngineSupervisor
from turnout.upstream.health import Bootstrap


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
        return engine_for(*target, wait=0)
    except Failure:
        return None
