"""Notices, and the event streams that carry them with the status and the log.

Each stream keeps only its position, so a reader that stalls holds no backlog.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from typing import Literal

import msgspec

from turnout.control.messages import Event, Logged, Notice, Pulse, Sample
from turnout.control.node_changes import without_unchanged
from turnout.control.routes import Streamed
from turnout.core.errors import Failure
from turnout.core.tasks import supervise
from turnout.core.text import printable
from turnout.core.verdict import DIRECT
from turnout.monitoring.flow_log import log_entries
from turnout.monitoring.metrics import Sums
from turnout.router.table import FlowTable

log = logging.getLogger(__name__)

MAX_NOTICES = 100
MAX_QUIETED = 1024

Kind = Literal[
    "node_down", "node_up", "node_slow", "firewall_repaired", "app_rerouted", "subscription_ending"
]
Level = Literal["info", "warning", "error"]

_SETTINGS: dict[Kind, Literal["nodes", "protection", "apps"]] = {
    "node_down": "nodes",
    "node_up": "nodes",
    "node_slow": "nodes",
    "firewall_repaired": "protection",
    "app_rerouted": "apps",
    "subscription_ending": "nodes",
}

MAX_STREAMS = 32
MAX_SAMPLES = 120
MAX_LOGGED = 200  # in one event
PULSE_SECONDS = 1.0


class Notices:
    """The recent notices, and how many of each kind were posted."""

    def __init__(self, on_post: Callable[[], None] = lambda: None) -> None:
        self._on_post = on_post
        self._recent: deque[Notice] = deque(maxlen=MAX_NOTICES)
        self._quiet_until: dict[Hashable, float] = {}
        self.counts: Counter[Kind] = Counter(dict.fromkeys(_SETTINGS, 0))

    def after(self, last_id: int) -> list[Notice]:
        return [notice for notice in self._recent if notice.id > last_id]

    @property
    def last_id(self) -> int:
        return self.counts.total()

    def is_news(self, topic: Hashable, quiet_seconds: float) -> bool:
        """True at most once in that time."""
        now = time.monotonic()
        if self._quiet_until.get(topic, now) > now:
            return False
        self._quiet_until.pop(topic, None)
        self._quiet_until[topic] = now + quiet_seconds
        if len(self._quiet_until) > MAX_QUIETED:
            del self._quiet_until[next(iter(self._quiet_until))]
        return True

    def post(self, kind: Kind, level: Level, message: str, subject: str | None = None) -> None:
        self.counts[kind] += 1
        self._recent.append(
            Notice(
                id=self.last_id,
                time=time.time(),
                kind=kind,
                level=level,
                message=printable(message),
                setting=_SETTINGS[kind],
                subject=subject,
            )
        )
        log.log(logging.getLevelNamesMapping()[level.upper()], "notice: %s", message)
        self._on_post()


def _frame(event: Event) -> bytes:
    return b"data: " + msgspec.json.encode(event) + b"\n\n"


class Broadcast:
    """`take_pulse` gives a pulse without traffic, and brings `upstreams` up to date."""

    def __init__(
        self, take_pulse: Callable[[], Awaitable[Pulse]], upstreams: Sums, table: FlowTable
    ) -> None:
        self._take_pulse, self._upstreams, self._table = take_pulse, upstreams, table
        self.notices = Notices(self._wake)
        self.streams = 0
        self._updated = asyncio.Event()  # replaced after each use
        self._pulsing: asyncio.Task[None] | None = None
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._sample_count = 0
        self._pulse: Pulse | None = None
        self._pulse_frame = b""

    def open(self, with_log: bool, only_changes: bool = False) -> Streamed:
        if self.streams >= MAX_STREAMS:
            raise Failure(f"{MAX_STREAMS} event streams are open, which is the limit")
        return Streamed(self._frames(with_log, only_changes))

    async def close(self) -> None:
        if self._pulsing:
            self._pulsing.cancel()
            await asyncio.gather(self._pulsing, return_exceptions=True)

    async def _frames(self, with_log: bool, only_changes: bool) -> AsyncGenerator[bytes]:
        notice_id = self.notices.last_id
        entry_id = max((entry.id for entry in log_entries(self._table, 0, 1)), default=0)
        sent: Pulse | None = None
        sample_count = 0
        self.streams += 1
        if self._pulsing is None or self._pulsing.done():
            self._pulsing = supervise("report the daemon's state", self._send_pulses)
        try:
            while self._pulse is None:
                await self._updated.wait()
            while True:
                updated, frames = self._updated, []
                if self._pulse is not sent:
                    known = sent if only_changes else None
                    frames.append(self._pulse_with(self._sample_count - sample_count, known))
                    sent, sample_count = self._pulse, self._sample_count
                frames += map(_frame, self.notices.after(notice_id))
                notice_id = self.notices.last_id
                if with_log and (entries := log_entries(self._table, entry_id, MAX_LOGGED)):
                    missed = entries[-1].id - entry_id > len(entries)
                    frames.append(_frame(Logged(entries=entries, missed=missed)))
                    entry_id = entries[-1].id
                if frames:
                    yield b"".join(frames)
                await updated.wait()
        finally:
            self.streams -= 1

    def _pulse_with(self, samples: int, known: Pulse | None) -> bytes:
        assert self._pulse is not None
        if known is None and samples == len(self._pulse.traffic):
            return self._pulse_frame
        traffic = list(self._samples)[max(0, len(self._samples) - samples) :]
        pulse = without_unchanged(self._pulse, known) if known else self._pulse
        return _frame(msgspec.structs.replace(pulse, traffic=traffic))

    async def _send_pulses(self) -> None:
        while self._samples and self._samples[0].time < time.time() - MAX_SAMPLES * PULSE_SECONDS:
            self._samples.popleft()
        before: tuple[float, list[int]] | None = None
        while self.streams:
            began = time.monotonic()
            try:
                pulse = await self._take_pulse()
            except Exception:  # the next one may work, and readers can tell that one is late
                log.exception("cannot report the daemon's state")
            else:
                now, counts = time.monotonic(), self._counts()
                if before is not None:
                    gained = (new - old for new, old in zip(counts, before[1], strict=True))
                    pulse.traffic = [_sample(*(each / (now - before[0]) for each in gained))]
                    self._samples += pulse.traffic
                    self._sample_count += 1
                before, self._pulse, self._pulse_frame = (now, counts), pulse, _frame(pulse)
                self._wake()
            await asyncio.sleep(max(PULSE_SECONDS / 4, began + PULSE_SECONDS - time.monotonic()))
        self._pulse, self._pulse_frame = None, b""

    def _counts(self) -> list[int]:
        direct = self._upstreams.get(DIRECT)
        return [
            sum(row.sent for row in self._upstreams) - direct.sent,
            sum(row.received for row in self._upstreams) - direct.received,
            direct.sent,
            direct.received,
        ]

    def _wake(self) -> None:
        self._updated.set()
        self._updated = asyncio.Event()


def _sample(*rates: float) -> Sample:
    tunnel_sent, tunnel_received, direct_sent, direct_received = map(round, rates)
    return Sample(
        time=time.time(),
        tunnel_sent=tunnel_sent,
        tunnel_received=tunnel_received,
        direct_sent=direct_sent,
        direct_received=direct_received,
    )
