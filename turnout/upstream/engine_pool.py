"""A supervisor for each engine, and the reserve of nodes that their children may take along."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from turnout.core.errors import Failure
from turnout.upstream.engine_child import Engine, Target
from turnout.upstream.engine_supervisor import EngineSupervisor
from turnout.upstream.health import Bootstrap
from turnout.upstream.installed import ENGINES, engine_for
from turnout.upstream.reserve import Reserve


class EnginePool:
    def __init__(
        self, mark: int | None, bootstrap: Bootstrap, wanted: Callable[[Engine], set[Target]]
    ) -> None:
        self.reserve = Reserve(bootstrap, self.refresh)
        self._supervisors = {
            engine: EngineSupervisor(engine, mark, wanted, self._spare) for engine in ENGINES
        }
        self._engines: dict[Target, Engine] = {}  # of the reserve; choosing one searches PATH

    def __getitem__(self, engine: Engine) -> EngineSupervisor:
        return self._supervisors[engine]

    def refresh(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.refresh()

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

    def _spare(self, engine: Engine) -> set[Target]:
        known, self._engines = self._engines, {}
        for target in self.reserve.targets():
            with suppress(Failure):
                self._engines[target] = known.get(target) or engine_for(*target)
        return {target for target, chosen in self._engines.items() if chosen is engine}
