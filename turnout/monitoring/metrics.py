"""Counts flows and bytes by application, name and upstream, and renders Prometheus metrics.

No metric's label holds a name or an address that traffic chose.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

from turnout.control.messages import Status, Total, Totals
from turnout.router.flow import Flow

MAX_KEYS = 4096
OTHER = "(other)"

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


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
    """`on_bytes` is told of each new flow, and of what it has sent and received since."""

    def __init__(self, on_bytes: Callable[[Flow, int, int], None]) -> None:
        self._on_bytes = on_bytes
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
        self._on_bytes(flow, sent, received)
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


_Series = tuple[Mapping[str, str], float]


def render(
    status: Status, upstreams: Iterable[Total], in_kernel: int, notices: Iterable[tuple[str, int]]
) -> bytes:
    rows, flows = list(upstreams), status.flows
    nodes = [node for node in status.nodes if node.tried]
    about = {"version": status.version, "mode": status.mode, "kill_switch": status.kill_switch}
    lines = [
        *_family("info", "gauge", "The version and the switches", [(about, 1)]),
        *_one("start_time_seconds", "gauge", "When the daemon started", status.started),
        *_one("gateway_enabled", "gauge", "Whether the gateway is on", status.gateway),
        *_one("paused", "gauge", "Whether a pause is on", status.paused_until is not None),
        *_one("rules", "gauge", "Rules in the active profile", status.rules),
        *_one("warnings", "gauge", "Warnings that the status shows", len(status.warnings)),
        *_family(
            "open_flows",
            "gauge",
            "Flows that are open",
            [({"carrier": "relay"}, flows.open), ({"carrier": "kernel"}, in_kernel)],
        ),
        *_one("refused_flows_total", "counter", "Flows that were blocked or failed", flows.refused),
        *_one("nameless_flows_total", "counter", "Flows that lacked a needed name", flows.nameless),
        *_family(
            "flows_total",
            "counter",
            "Flows by upstream",
            [({"upstream": row.key}, row.flows) for row in rows],
        ),
        *_family(
            "sent_bytes_total",
            "counter",
            "Bytes from clients",
            [({"upstream": row.key}, row.sent) for row in rows],
        ),
        *_family(
            "received_bytes_total",
            "counter",
            "Bytes to clients",
            [({"upstream": row.key}, row.received) for row in rows],
        ),
        *_family(
            "node_up",
            "gauge",
            "Whether a node or a group can carry traffic",
            [({"node": node.name}, node.up) for node in nodes],
        ),
        *_family(
            "node_latency_seconds",
            "gauge",
            "The last check that passed",
            [({"node": n.name}, n.latency_ms / 1000) for n in nodes if n.latency_ms is not None],
        ),
        *_family(
            "notices_total",
            "counter",
            "Notices by kind",
            [({"kind": kind}, count) for kind, count in notices],
        ),
    ]
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _one(name: str, kind: Literal["counter", "gauge"], about: str, value: float) -> Iterator[str]:
    return _family(name, kind, about, [({}, value)])


def _family(
    name: str, kind: Literal["counter", "gauge"], about: str, series: Iterable[_Series]
) -> Iterator[str]:
    yield f"# HELP turnout_{name} {about}."
    yield f"# TYPE turnout_{name} {kind}"
    for labels, value in series:
        pairs = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels.items())
        yield f"turnout_{name}{f'{{{pairs}}}' if pairs else ''} {+value}"
