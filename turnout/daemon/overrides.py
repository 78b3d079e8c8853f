"""What differs from the file for a while: a pause, switches on trial, and pinned processes.

None of it is in the file, so a reboot ends it all.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path

import msgspec

from turnout.apps.owners.lookup import Owners
from turnout.config.edits import SetGateway, SetKillSwitch
from turnout.core.durations import show_duration
from turnout.core.errors import Failure
from turnout.core.verdict import DIRECT, Verdict
from turnout.router.snapshot import Pin, Snapshot
from turnout.storage.files import write_atomically

Switch = SetGateway | SetKillSwitch

log = logging.getLogger(__name__)

VERSION = 1
MAX_PINS = 256
MAX_DETACHED = 64  # for each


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
                f"what is on trial is undone in {show_duration(self.trial.left)} unless you run "
                "`turnout confirm`"
            )
        return found


class _Stored(msgspec.Struct):
    version: int
    commands: list[tuple[int, int, str]]  # the pid, when it started, and its action
    detached: list[list[tuple[int, int]]] = []  # for each command, its orphans


class Pins:
    """Keeps the commands that `exec` and `portal` have put on a route of their own.

    `exec` is written down, so that a restart does not turn a running command loose.
    """

    def __init__(self, state: Path, owners: Owners) -> None:
        self._path, self._owners = state / "exec.json", owners
        self._saved = _Stored(VERSION, [])

    def for_command(self, pid: int, action: str) -> PinnedProcess:
        return self._pin(pid, Verdict(action, None, "exec"), None)

    def for_portal(self, pid: int, seconds: float) -> PinnedProcess:
        return self._pin(pid, Verdict(DIRECT, None, "portal"), Deadline.after(seconds))

    def recall(self) -> tuple[PinnedProcess, ...]:
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
            if stored.version != VERSION:
                raise ValueError(f"version {stored.version} is not {VERSION}")
        except FileNotFoundError:
            return ()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning(
                "%s cannot be read, so any command under `exec` now follows the rules: %s",
                self._path,
                error,
            )
            return ()
        self._saved, found = stored, []
        each_detached = chain(stored.detached, repeat([]))
        for (pid, started, action), detached in zip(
            stored.commands[:MAX_PINS], each_detached, strict=False
        ):
            pin = Pin(_new_key(), Verdict(action, None, "exec"))
            roots = [(pid, started), *detached[:MAX_DETACHED]]
            if [root for root in roots if self._owners.repin(*root, pin.key)]:
                found.append(PinnedProcess(pin, pid, started, None))
        return tuple(found)

    def is_live(self, pinned: PinnedProcess) -> bool:
        return self._owners.pin_is_live(pinned.pin.key)

    def keep(self, old: Iterable[PinnedProcess], new: tuple[PinnedProcess, ...]) -> None:
        for pinned in set(old) - set(new):
            self._owners.unpin(pinned.pin.key)
        self.save(new)

    def save(self, pinned: Iterable[PinnedProcess]) -> None:
        lasting = [each for each in pinned if each.ends is None]
        commands = [(each.pid, each.started, each.pin.verdict.action) for each in lasting]
        stored = _Stored(VERSION, commands, list(map(self._detached_from, lasting)))
        if stored == self._saved:
            return
        self._saved = stored
        try:
            if commands:
                write_atomically(self._path, msgspec.json.encode(stored))
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("a restart would end the routes of `exec`: %s: %s", self._path, error)

    def _detached_from(self, pinned: PinnedProcess) -> list[tuple[int, int]]:
        roots = self._owners.pin_roots(pinned.pin.key)
        return [root for root in roots if root != (pinned.pid, pinned.started)][:MAX_DETACHED]

    def _pin(self, pid: int, verdict: Verdict, ends: Deadline | None) -> PinnedProcess:
        pin = Pin(_new_key(), verdict)
        with contextlib.suppress(OSError, LookupError):
            return PinnedProcess(pin, pid, self._owners.pin(pid, pin.key), ends)
        raise Failure("the daemon cannot see this process; is it in another container?")


def _new_key() -> str:
    return f"pin:{secrets.token_hex(8)}"
