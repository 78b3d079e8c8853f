"""What differs from the file for a while: a pause, switches on trial, and pinned processes.

None of it is in the file, so a reboot ends it all.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from turnout.config.edits import SetGateway, SetKillSwitch
from turnout.core.durations import show_duration
from turnout.router.snapshot import Pin, Snapshot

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
class PinnedProcess:
    pin: Pin
    pid: int
    started: int
    ends: Deadline | None  # in any case, when it and all that it started have exited


@dataclass(frozen=True, slots=True)
class Overrides:
    pause: Deadline | None = None
    trial: Deadline | None = None
    switches: tuple[Switch, ...] = ()
    pinned: tuple[PinnedProcess, ...] = ()

    def over(self, snapshot: Snapshot) -> Snapshot:
        config = snapshot.config
        for switch in self.switches:
            if isinstance(switch, SetGateway):
                config = replace(config, gateway=replace(config.gateway, enabled=switch.enabled))
            else:
                config = replace(config, chosen_kill_switch=switch.mode)
        pins = tuple(each.pin for each in self.pinned)
        return replace(snapshot, config=config, paused=self.pause is not None, pins=pins)

    def trying(self, switch: Switch, seconds: float) -> "Overrides":
        others = self.without([switch]).switches
        return replace(self, switches=(*others, switch), trial=Deadline.after(seconds))

    def without(self, edits: Iterable[object]) -> "Overrides":
        """Once a switch is set for good, its trial is over."""
        kinds = set(map(type, edits))
        left = tuple(switch for switch in self.switches if type(switch) not in kinds)
        return replace(self, switches=left, trial=self.trial if left else None)

    def unexpired(self, is_live: Callable[[PinnedProcess], bool]) -> "Overrides":
        in_time = (each for each in self.pinned if each.ends is None or each.ends.left > 0)
        current = replace(self, pinned=tuple(filter(is_live, in_time)))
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
        for each in self.pinned:
            if each.ends:
                found.append(f"a portal's browser goes direct for {show_duration(each.ends.left)}")
        if self.trial:
            found.append(
                f"the last switch is undone in {show_duration(self.trial.left)} unless you run "
                "`turnout confirm`"
            )
        return found
