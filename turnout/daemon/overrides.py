"""What differs from the file for a while: a pause, and switches that await confirmation.

Neither is written down, so a restart or a reboot also ends them.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from turnout.config.edits import SetGateway, SetKillSwitch
from turnout.core.durations import show_duration
from turnout.router.snapshot import Snapshot

Switch = SetGateway | SetKillSwitch


@dataclass(frozen=True, slots=True)
class Deadline:
    """Passes by whichever clock is first: one stops during sleep, and the other can be set back."""

    wall: float
    steady: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.time() + seconds, time.monotonic() + seconds)

    @property
    def left(self) -> float:
        return min(self.wall - time.time(), self.steady - time.monotonic())


@dataclass(frozen=True, slots=True)
class Overrides:
    pause: Deadline | None = None
    trial: Deadline | None = None
    switches: tuple[Switch, ...] = ()

    def over(self, snapshot: Snapshot) -> Snapshot:
        config = snapshot.config
        for switch in self.switches:
            if isinstance(switch, SetGateway):
                config = replace(config, gateway=replace(config.gateway, enabled=switch.enabled))
            else:
                config = replace(config, kill_switch=switch.mode)
        return replace(snapshot, config=config, paused=self.pause is not None)

    def trying(self, switch: Switch, seconds: float) -> "Overrides":
        others = self.without([switch]).switches
        return replace(self, switches=(*others, switch), trial=Deadline.after(seconds))

    def without(self, edits: Iterable[object]) -> "Overrides":
        """Once a switch is set for good, its trial is over."""
        kinds = set(map(type, edits))
        left = tuple(switch for switch in self.switches if type(switch) not in kinds)
        return replace(self, switches=left, trial=self.trial if left else None)

    def unexpired(self) -> "Overrides":
        current = self
        if self.pause and self.pause.left <= 0:
            current = replace(current, pause=None)
        if self.trial and self.trial.left <= 0:
            current = replace(current, trial=None, switches=())
        return current

    async def wait(self) -> None:
        """Sleeps until something may have expired."""
        deadlines = [each.left for each in (self.pause, self.trial) if each]
        await asyncio.sleep(max(0.05, min([1.0, *deadlines])))

    def warnings(self) -> list[str]:
        found = []
        if self.pause:
            found.append(
                f"paused for {show_duration(self.pause.left)}: this machine's traffic goes out "
                "directly, unprotected, until then or `turnout resume`"
            )
        if self.trial:
            found.append(
                f"the last switch is undone in {show_duration(self.trial.left)} unless you run "
                "`turnout confirm`"
            )
        return found
