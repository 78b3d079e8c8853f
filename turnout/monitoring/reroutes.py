"""Notices an application whose traffic takes a route that no edit explains."""

import time
from collections import deque
from collections.abc import Hashable

from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, kind_of
from turnout.monitoring.app_traffic import is_incidental
from turnout.monitoring.notices import Notices
from turnout.router.flow import Flow
from turnout.router.snapshot import Snapshot

QUIET_SECONDS = 3600.0  # for one application, route and cause
MAX_A_MINUTE = 5
MAX_DESTINATIONS = 4096

_HOW = {DIRECT: "direct", TUNNEL: "through the VPN"}


def _intent(snapshot: Snapshot) -> Hashable:
    """What the user has asked for. A download changes routes and leaves this as it was."""
    classifier = snapshot.classifier
    return snapshot.config.revision, len(classifier.rules), snapshot.paused, snapshot.pins


class Reroutes:
    def __init__(self, notices: Notices, snapshot: Snapshot) -> None:
        self._notices = notices
        self._intent, self._since = _intent(snapshot), 0.0
        self._last: dict[tuple[str, str, int, str], str] = {}
        self._posted: deque[float] = deque(maxlen=MAX_A_MINUTE)

    def follow(self, snapshot: Snapshot) -> None:
        if _intent(snapshot) != self._intent:
            self._intent, self._since = _intent(snapshot), time.time()
            self._last.clear()

    def check(self, app: str, expected: str | None, flow: Flow, snapshot: Snapshot) -> None:
        if (
            flow.way == BLOCK
            or flow.started < self._since
            or flow.verdict.reason in ("exec", "portal")
            or snapshot.paused
            or _intent(snapshot) != self._intent  # an edit is being applied
        ):
            return
        kind, target = kind_of(flow.way), flow.name or flow.host
        if expected is not None:
            if kind != kind_of(expected) and not is_incidental(flow):
                self._post(app, flow, f"although its rule says {expected}")
            return
        key = app, target, flow.port, flow.transport
        before = self._last.pop(key, kind)
        self._last[key] = kind
        if len(self._last) > MAX_DESTINATIONS:
            del self._last[next(iter(self._last))]
        if before != kind and not is_incidental(flow):
            self._post(app, flow, f"and went {_HOW[before]} before")

    def _post(self, app: str, flow: Flow, contrast: str) -> None:
        now, kind, rule = time.monotonic(), kind_of(flow.way), flow.verdict.text
        if len(self._posted) == MAX_A_MINUTE and now - self._posted[0] < 60:
            return
        if not self._notices.is_news((app, kind, rule), QUIET_SECONDS):
            return
        self._posted.append(now)
        cause = f"the rule '{rule}' decided" if rule else "no rule matched"
        self._notices.post(
            "app_rerouted",
            "warning" if kind == DIRECT else "info",
            f"{app} went {_HOW[kind]} to {flow.name or flow.host}, {contrast}: {cause}",
            app,
        )
