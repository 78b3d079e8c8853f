"""Commands that `exec` and `portal` have put on a route of their own."""

import contextlib
import logging
import secrets
from collections.abc import Iterable
from pathlib import Path

import msgspec

from turnout.apps.owners import Owners
from turnout.config.files import write_atomically
from turnout.core.errors import Failure
from turnout.core.verdict import DIRECT, Verdict
from turnout.daemon.overrides import Deadline, PinnedProcess
from turnout.router.snapshot import Pin

log = logging.getLogger(__name__)

VERSION = 1
MAX_PINS = 256


class _Stored(msgspec.Struct):
    version: int
    commands: list[tuple[int, int, str]]  # the pid, when it started, and its action


class Pins:
    """`exec` is written down, so that a restart does not turn a running command loose."""

    def __init__(self, state: Path, owners: Owners) -> None:
        self._path, self._owners = state / "exec.json", owners
        self._saved: list[tuple[int, int, str]] = []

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
        self._saved, found = stored.commands, []
        for pid, started, action in stored.commands[:MAX_PINS]:
            pin = Pin(_new_key(), Verdict(action, None, "exec"))
            if self._owners.repin(pid, started, pin.key):
                found.append(PinnedProcess(pin, pid, started, None))
        return tuple(found)

    def is_live(self, pinned: PinnedProcess) -> bool:
        return self._owners.pin_is_live(pinned.pin.key)

    def keep(self, old: Iterable[PinnedProcess], new: tuple[PinnedProcess, ...]) -> None:
        for pinned in set(old) - set(new):
            self._owners.unpin(pinned.pin.key)
        commands = [(p.pid, p.started, p.pin.verdict.action) for p in new if p.ends is None]
        if commands == self._saved:
            return
        self._saved = commands
        try:
            if commands:
                write_atomically(self._path, msgspec.json.encode(_Stored(VERSION, commands)))
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("a restart would end the routes of `exec`: %s: %s", self._path, error)

    def _pin(self, pid: int, verdict: Verdict, ends: Deadline | None) -> PinnedProcess:
        pin = Pin(_new_key(), verdict)
        with contextlib.suppress(OSError, LookupError):
            return PinnedProcess(pin, pid, self._owners.pin(pid, pin.key), ends)
        raise Failure("the daemon cannot see this process; is it in another container?")


def _new_key() -> str:
    return f"pin:{secrets.token_hex(8)}"
