"""The open flows, and a bounded record of decisions and events."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

from turnout.control.messages import FlowCounts, LogEntry
from turnout.core.addresses import Endpoint
from turnout.core.facts import Facts
from turnout.core.protocols import Refusal, Refused
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, Verdict
from turnout.router.blocked_names import BlockedName, BlockedNames
from turnout.router.devices import Devices
from turnout.router.flow import NOT_JUDGED, Flow
from turnout.router.shares import Shares, Shortages, descriptors_for_flows

MAX_FLOWS = 100_000
DESCRIPTORS_EACH = 2  # of a relayed TCP flow
MAX_DECISIONS = 2000
MAX_EVENTS = 500  # kept apart, so that a burst of flows cannot push a warning out
REPEAT_SECONDS = 10.0  # a blocked name that is asked again this soon keeps its place in the log

Level = Literal["info", "warning", "error"]
Tally = TypeVar("Tally")


class LoggedFlow(NamedTuple):
    id: int
    time: float
    flow: Flow
    outcome: str
    level: Level


Logged = LoggedFlow | BlockedName | LogEntry


class FlowTable:
    def __init__(self) -> None:
        self._open: dict[int, Flow] = {}
        self.shortages = Shortages()
        self.flows = Shares("open flows", MAX_FLOWS, self.shortages)
        # Whatever else holds sockets for a client, such as a handshake, takes from these too.
        self.descriptors = Shares("descriptors for flows", descriptors_for_flows(), self.shortages)
        self._crowding: set[str] = set()  # sources that had no room left when last seen
        self._decisions: deque[LoggedFlow] = deque(maxlen=MAX_DECISIONS)
        self._events: deque[LogEntry] = deque(maxlen=MAX_EVENTS)
        self._blocked_names = BlockedNames()
        self.devices: Devices | None = None  # tells whose an address is
        self._entry_ids = itertools.count(1)
        self._on_decision: Callable[[Flow], None] | None = None
        self._catch_up: Callable[[], None] = lambda: None
        self._total = self._refused = self.nameless = 0
        self._hits: dict[str | None, int] = {}
        self.on_number: Callable[[Flow], None] | None = None
        # Told when the journal of flows that began, ended or grew gets its first entry.
        self.on_journal: Callable[[], None] | None = None
        self._journal: list[Flow] = []

    def collect_from(self, catch_up: Callable[[], None]) -> None:
        """`catch_up` enters the flows that began or ended outside Python. Each read calls it."""
        self._catch_up = catch_up

    def watch_decisions(self, on_decision: Callable[[Flow], None] | None) -> None:
        """Replaces the watcher, after telling the old one of every flow decided so far."""
        self._catch_up()
        self._on_decision = on_decision

    def view(self, tally: Tally) -> Callable[[], Tally]:
        """Returns a getter for what a watcher keeps, which is then as current as the table."""

        def current() -> Tally:
            self._catch_up()
            return tally

        return current

    @property
    def hits(self) -> dict[str | None, int]:
        """How many flows each rule has decided, by its text. None stands for the default."""
        self._catch_up()
        return self._hits

    def __iter__(self) -> Iterator[Flow]:
        self._catch_up()
        return iter(list(self._open.values()))

    @property
    def room(self) -> int:
        """For flows that open unasked. None while a source has used up its share."""
        if self._crowding:
            self._crowding = {each for each in self._crowding if not self._has_room(each)}
            if self._crowding:
                return 0
        flows, descriptors = self.flows, self.descriptors
        sockets = (descriptors.limit - descriptors.total) // DESCRIPTORS_EACH
        return min(flows.limit - flows.total, sockets)

    def _has_room(self, source: str) -> bool:
        return self.flows.has_room(source) and self.descriptors.has_room(source)

    def count(self, flow: Flow, started: float) -> None:
        self._total += 1
        flow.id, flow.started = self._total, started

    def number(self, flow: Flow) -> None:
        self._catch_up()
        self.count(flow, time.time())
        self.flows.check(flow.client[0])
        self.descriptors.check(flow.client[0])
        if self.on_number is not None:
            self.on_number(flow)

    def add(self, flow: Flow) -> None:
        self._open[flow.id], source = flow, flow.client[0]
        self.flows.take(source)
        if flow.transport == "tcp":
            self.descriptors.take(source, DESCRIPTORS_EACH)
        if not self._has_room(source):
            self._crowding.add(source)
        self.note(flow)

    def remove(self, flow: Flow) -> bool:
        if self._open.pop(flow.id, None) is None:
            return False
        self.flows.give_back(flow.client[0])
        if flow.transport == "tcp":
            self.descriptors.give_back(flow.client[0], DESCRIPTORS_EACH)
        self.record(flow)
        return True

    def decided(self, flow: Flow, way: str) -> None:
        flow.way, verdict = way, flow.verdict
        flow.taken = flow.route, verdict, flow.in_pause
        if verdict.rule or (verdict.reason == "default" and verdict is not NOT_JUDGED):
            self._hits[verdict.text] = self._hits.get(verdict.text, 0) + 1
        self.record(flow)

    def record(self, flow: Flow) -> None:
        if self.on_journal is not None:
            if not self._journal:
                self.on_journal()
            self._journal.append(flow)

    def take_journal(self) -> list[Flow]:
        flows, self._journal = self._journal, []
        return flows

    def refuse(self, flow: Flow, refused: Refused) -> None:
        self._refused += 1
        if not flow.way:
            self.decided(flow, BLOCK)
        if refused.refusal is Refusal.BLOCKED:
            self.note(flow, "" if flow.verdict.action == BLOCK else str(refused))
        else:
            self.note(flow, f"refused: {refused}", "warning")

    def note(self, flow: Flow, outcome: str = "", level: Level = "info") -> None:
        self._decisions.append(LoggedFlow(next(self._entry_ids), time.time(), flow, outcome, level))
        if outcome:
            return
        if not flow.way:
            self.decided(flow, flow.member or flow.route)
        if self._on_decision is not None:
            self._on_decision(flow)

    def note_blocked_name(self, name: str, asker: Endpoint, verdict: Verdict) -> None:
        """Counts a query that the resolver refused. Repeats share one entry of the log."""
        if verdict.rule or verdict.reason == "default":
            self._hits[verdict.text] = self._hits.get(verdict.text, 0) + 1
        device, now = self.devices.key_of(asker[0]) if self.devices else asker[0], time.time()
        known = self._blocked_names.find(device, name)
        if known is None or known.flow.verdict != verdict:
            flow = Flow("dns", "udp", asker, name, 0, protocol="dns")
            flow.facts, flow.verdict = Facts(name), verdict
            self.count(flow, now)
            self._refused += 1
            self._blocked_names.put(device, BlockedName(next(self._entry_ids), now, flow))
            return
        known.queries += 1
        if not 0 <= now - known.time < REPEAT_SECONDS:
            known.id = next(self._entry_ids)
            known.time = known.flow.started = now
            self._blocked_names.put(device, known)

    def note_event(self, record: logging.LogRecord) -> None:
        level: Level = "info"
        if record.levelno >= logging.WARNING:
            level = "error" if record.levelno >= logging.ERROR else "warning"
        self._events.append(
            LogEntry(
                id=next(self._entry_ids),
                time=record.created,
                kind="event",
                level=level,
                message=printable(record.getMessage()),
            )
        )

    def counts(self) -> FlowCounts:
        self._catch_up()
        return FlowCounts(
            open=len(self._open), total=self._total, refused=self._refused, nameless=self.nameless
        )

    def latest(self, after: int, limit: int) -> list[Logged]:
        """The latest `limit` entries whose id is above `after`, oldest first."""
        self._catch_up()
        records: list[Logged] = [*self._decisions, *self._blocked_names.all(), *self._events]
        fresh = sorted((each for each in records if each.id > after), key=lambda each: each.id)
        return fresh[max(0, len(fresh) - limit) :]
