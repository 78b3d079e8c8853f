"""Flows and bytes since the start, by application, name and upstream."""

import time
from collections.abc import Iterator

from turnout.control.messages import Total, Totals
from turnout.router.flow import Flow

MAX_KEYS = 4096
OTHER = "(other)"


class Sums:
    """When it is full, the smaller half of its rows become one, so the column sums stay true."""

    def __init__(self) -> None:
        self._rows: dict[str, Total] = {}

    def __iter__(self) -> Iterator[Total]:
        return iter(self._rows.values())

    def get(self, key: str) -> Total:
        return self._rows.get(key) or Total(key=key)

    def add(self, key: str, flows: int, sent: int, received: int) -> None:
        row = self._rows.get(key)
        if row is None:
            if len(self._rows) >= MAX_KEYS:
                self._shrink()
            row = self._rows.setdefault(key, Total(key=key))
        row.flows += flows
        row.sent += sent
        row.received += received

    def ranked(self) -> list[Total]:
        return sorted(self, key=lambda row: row.sent + row.received, reverse=True)

    def _shrink(self) -> None:
        rows = self.ranked()
        self._rows = {row.key: row for row in rows[: MAX_KEYS // 2]}
        rest = rows[MAX_KEYS // 2 :]
        self.add(
            OTHER,
            sum(row.flows for row in rest),
            sum(row.sent for row in rest),
            sum(row.received for row in rest),
        )


class Ledger:
    def __init__(self) -> None:
        self._since = time.time()
        self.apps, self.names, self.upstreams = Sums(), Sums(), Sums()

    def enter(self, flow: Flow, app: str | None) -> None:
        """Adds what is new since the flow was last entered."""
        carrier, before = flow.carrier, flow.entered
        now = (carrier.sent, carrier.received) if carrier else (0, 0)
        if now == before:
            return
        flow.entered = now
        if before is None:
            flows, (sent, received) = 1, now
        else:
            flows, sent, received = 0, now[0] - before[0], now[1] - before[1]
        self.upstreams.add(flow.way, flows, sent, received)
        self.names.add(flow.name or flow.host, flows, sent, received)
        if app is not None:
            self.apps.add(app, flows, sent, received)

    def credit(self, flow: Flow, app: str) -> None:
        """For a flow whose application has only now been found."""
        if flow.entered is not None:
            self.apps.add(app, 1, *flow.entered)

    def totals(self) -> Totals:
        return Totals(
            since=self._since,
            apps=self.apps.ranked(),
            names=self.names.ranked(),
            upstreams=self.upstreams.ranked(),
        )
