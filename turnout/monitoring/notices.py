"""The recent notices."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Literal

from turnout.control.activity_messages import Notice
from turnout.core.text import printable

log = logging.getLogger(__name__)

MAX_NOTICES = 100
MAX_QUIETED = 1024

Kind = Literal["node_down", "node_up", "node_slow", "firewall_repaired", "app_rerouted"]
Level = Literal["info", "warning", "error"]

_SETTINGS: dict[Kind, Literal["nodes", "protection", "apps"]] = {
    "node_down": "nodes",
    "node_up": "nodes",
    "node_slow": "nodes",
    "firewall_repaired": "protection",
    "app_rerouted": "apps",
}


class Notices:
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
