"""Lends each name a pair of stand-in addresses, and remembers the loans across a restart.

A loan is on disk before anyone hears of it, so no later daemon gives its address another name.
"""

import json
import logging
import random
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

from turnout.core.log_throttle import LogThrottle
from turnout.core.stand_ins import SLOTS, addresses_at
from turnout.storage.private import PrivateLog, read_private

log = logging.getLogger(__name__)

FILE: Final = "stand-ins.jsonl"
HOLD_SECONDS: Final = 86_400  # after its last use; programs keep an address long after its TTL
RENEWAL_SECONDS: Final = 3600
_HEADER = b'{"version": 1}\n'
_INSTEAD = "names that would get one are asked through the tunnel"


class _Loan(NamedTuple):
    name: str
    until: float


class StandInPool:
    def __init__(
        self,
        state: Path,
        on_lent: Callable[[str], None],
        now: Callable[[], float] = time.time,
        size: int = SLOTS,
    ) -> None:
        """`on_lent` hears of each address when it first stands for a name."""
        self._path, self._on_lent, self._now, self._size = state / FILE, on_lent, now, size
        self._loans: OrderedDict[int, _Loan] = OrderedDict()  # the first to end comes first
        self._slots: dict[str, int] = {}
        self._next = random.randrange(size)  # so that a lost file seldom means a reused address
        self._file: PrivateLog | None = None
        self._appended = 0
        self._log_throttle = LogThrottle(log)

    def recall(self) -> None:
        """Reads back the loans of earlier daemons."""
        try:
            header, *lines = read_private(self._path).splitlines(keepends=True) or [b""]
        except FileNotFoundError:
            return
        except OSError as error:
            log.warning("cannot read %s (%s): starting afresh", self._path, error.strerror)
            return
        if header != _HEADER:
            log.warning("%s is damaged or from a newer version: starting afresh", self._path)
            return
        latest = self._now() + HOLD_SECONDS + RENEWAL_SECONDS
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:  # cut short by a full disk
                continue
            match record:
                case [int(slot), str(name), int(until)] if 0 <= slot < self._size:
                    self._enter(slot, _Loan(name, min(until, latest)))

    def lend(self, name: str) -> tuple[str, ...]:
        """The name's IPv4 and IPv6 stand-ins. Empty, with a warning, if it can have none."""
        slot = self._slots.get(name)
        if slot is None and (slot := self._free_slot()) is None:
            self._log_throttle.warn(f"every stand-in address is in use: more {_INSTEAD}")
            return ()
        return addresses_at(slot) if self._hold(slot, name) else ()

    def name_at(self, slot: int) -> str | None:
        """Counts as a use."""
        if (loan := self._loans.get(slot)) is None:
            return None
        self._hold(slot, loan.name)
        return loan.name

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _free_slot(self) -> int | None:
        if len(self._loans) < self._size:
            while self._next in self._loans:
                self._next = (self._next + 1) % self._size
            return self._next
        slot, oldest = next(iter(self._loans.items()))
        return slot if oldest.until <= self._now() else None

    def _hold(self, slot: int, name: str) -> bool:
        old, needed = self._loans.get(slot), self._now() + HOLD_SECONDS
        if old is not None and old.name == name and old.until >= needed:
            return True
        loan = _Loan(name, needed + RENEWAL_SECONDS)
        try:
            if self._file is None or self._appended > self._size:
                self.close()
                kept = b"".join(_line(*each) for each in self._loans.items())
                self._file, self._appended = PrivateLog(self._path, _HEADER + kept), 0
            self._file.append(_line(slot, loan))
        except OSError as error:
            self.close()
            self._log_throttle.warn(f"cannot write {self._path} ({error.strerror}): {_INSTEAD}")
            return False
        self._appended += 1
        self._enter(slot, loan)
        return True

    def _enter(self, slot: int, loan: _Loan) -> None:
        if old := self._loans.pop(slot, None):
            self._slots.pop(old.name, None)
        else:
            for address in addresses_at(slot):
                self._on_lent(address)
        self._loans[slot], self._slots[loan.name] = loan, slot


def _line(slot: int, loan: _Loan) -> bytes:
    return json.dumps([slot, loan.name, int(loan.until)]).encode() + b"\n"
