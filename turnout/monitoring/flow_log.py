"""Turns flows, and the decisions about them, into the API's messages."""

from turnout.control.messages import FlowInfo, LogEntry
from turnout.core.addresses import show_endpoint
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, kind_of
from turnout.router.blocked_names import BlockedName
from turnout.router.devices import LOCAL, Devices
from turnout.router.flow import Flow
from turnout.router.table import FlowTable, LoggedFlow


def log_entries(table: FlowTable, after: int, limit: int) -> list[LogEntry]:
    """The latest `limit` entries whose id is above `after`, oldest first."""
    latest = table.latest(after, limit)
    return [each if isinstance(each, LogEntry) else _entry(each, table.devices) for each in latest]


def describe(flow: Flow) -> FlowInfo:
    flow = flow.as_taken()
    kind, program = kind_of(flow.route), flow.program
    return FlowInfo(
        id=flow.id,
        started=flow.started,
        ingress=flow.ingress,
        transport=flow.protocol or flow.transport,
        client=show_endpoint(*flow.client),
        name=flow.name,
        address=flow.address,
        port=flow.port,
        action=kind,
        node=flow.node if kind == TUNNEL != flow.route else None,
        rule=flow.verdict.rule,
        rule_text=flow.verdict.text,
        reason=flow.verdict.reason,
        overruled=flow.overruled,
        refused=flow.way == BLOCK != flow.route,
        app=program.name if program else None,
        app_id=program.app_id if program else None,
        carrier="kernel" if flow.in_kernel else "relay",
        sent=flow.carrier.sent if flow.carrier else 0,
        received=flow.carrier.received if flow.carrier else 0,
    )


def _entry(decision: LoggedFlow | BlockedName, devices: Devices | None) -> LogEntry:
    if isinstance(decision, BlockedName):
        decision = LoggedFlow(decision.id, decision.time, decision.flow, _outcome(decision), "info")
    flow = decision.flow.as_taken()
    why = f"rule {flow.verdict.rule}" if flow.verdict.rule else flow.verdict.reason
    if flow.unsettled:
        missing = ", ".join(str(fact.name).lower() for fact in flow.unsettled)
        why += f", the most protective with the {missing} in doubt"
    target = show_endpoint(flow.name or flow.host, flow.port)
    if flow.protocol:
        target = flow.name or flow.host
    message = f"{flow.protocol or flow.transport} {target} -> {flow.route} ({why})"
    if flow.member:
        message += f" through {flow.member}"
    if flow.owner and flow.owner.name:
        message += f" for {flow.owner.name}"
    info, source = describe(flow), flow.client[0]
    key = devices.key_of(source) if devices else LOCAL
    if devices and key != LOCAL and (label := devices.label_of(key)) != source:
        info.device = label
    if key != LOCAL or flow.ingress == "dns":
        message += f" from {source}" + (f" ({info.device})" if info.device else "")
    if decision.outcome:
        message += f": {decision.outcome}"
    return LogEntry(
        id=decision.id,
        time=decision.time,
        kind="decision",
        level=decision.level,
        message=printable(message),
        flow=info,
    )


def _outcome(blocked: BlockedName) -> str:
    action, parts = blocked.flow.verdict.action, []
    if action == DIRECT:
        parts.append("the kill switch is in lockdown, which blocks direct traffic")
    elif action != BLOCK:
        parts.append("its group allows no traffic")
    if blocked.queries > 1:
        parts.append(f"asked {blocked.queries} times")
    return "; ".join(parts)
