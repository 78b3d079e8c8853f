"""The Prometheus text format. No label holds a name or an address that traffic chose."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from turnout.control.messages import Status, Total

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Series = tuple[Mapping[str, str], float]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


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
