"""`status`, `flows` and `log`: what the running daemon is doing."""

import sys
import time
from typing import Annotated

import typer

from turnout.control import routes
from turnout.control.client import AccessDenied, NotRunning
from turnout.control.messages import (
    MAX_LOG_ENTRIES,
    Concern,
    FlowIds,
    FlowInfo,
    KernelStatus,
    LeftoverGuard,
    Listener,
    LogEntry,
    NodeStatus,
    State,
    Status,
    SubscriptionStatus,
)
from turnout.core.addresses import show_endpoint
from turnout.core.errors import BadInput, Failure
from turnout.storage.paths import control_socket
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation
from turnout.ui.cli.node_rows import label

POLL_SECONDS = 0.25
MAX_STATUS_LINES = 23  # warnings included
MAX_NODE_LINES, MAX_ACCOUNT_LINES, MAX_LISTENER_LINES = 5, 2, 3
MAX_NOTICE_WIDTH = 80
_AFTER_A_CRASH = (
    "It stopped abruptly: if the kill switch is still closed, `sudo turnout down` opens it"
)
_LEFT_BEHIND = {
    None: "",
    "closed": ", but an earlier Turnout's is still closed",
    "possible": ", but an earlier Turnout's may still be closed",
}
_RELAYED_ONLY = "open counts relayed flows only; `turnout flows` lists the kernel's too"

app = new_app()


@app.command(cls=Command, epilog=examples("turnout status", "turnout status --json | jq .flows"))
def status(
    ctx: typer.Context,
    whole: Annotated[
        bool, typer.Option("--all", help="Show every node, account and warning.")
    ] = False,
) -> None:
    """Show the daemon's listeners, nodes and counts.

    Exits with status 1 when no daemon runs.
    """
    invocation = Invocation(ctx)
    try:
        current = invocation.client.status()
    except NotRunning as error:
        if _report_leftover_guard(invocation) is None and control_socket().is_socket():
            raise NotRunning(f"{error}. {_AFTER_A_CRASH}") from None  # a clean stop removes it
        raise
    except AccessDenied:
        _report_leftover_guard(invocation)
        raise
    if current.leftover_guard == "possible":
        _settle_leftover_guard(current)
    invocation.warn_if_other_file(current.config)
    if invocation.json:
        output.say_json(current)
    else:
        room = MAX_STATUS_LINES - _show_status(current, whole)
        # Remarks on the file can be many, and must not crowd out what is wrong right now.
        warnings = sorted(current.warnings, key=lambda text: text.startswith(current.config))
        output.warn(*_shortened(warnings, None if whole else room))


@app.command(cls=Command, epilog=examples("turnout flows", "turnout flows --json | jq '.[].name'"))
def flows(
    ctx: typer.Context,
    close: Annotated[
        list[int] | None, typer.Option("--close", metavar="ID", help="End that flow. Repeatable.")
    ] = None,
) -> None:
    """List the open flows and the route of each."""
    invocation = Invocation(ctx)
    if close:
        _close(invocation, close)
        return
    open_flows = invocation.client.flows()
    if invocation.json:
        output.say_json(open_flows)
    elif open_flows:
        header = ["ID", "AGE", "IN", "CLIENT", "DESTINATION", "ROUTE", "RULE", "SENT", "RECEIVED"]
        output.table([header, *map(_flow_row, open_flows)])
    else:
        output.say("No open flows.")


@app.command(cls=Command, epilog=examples("turnout log -n 20", "turnout log --follow --json"))
def log(
    ctx: typer.Context,
    lines: Annotated[
        int, typer.Option("--lines", "-n", metavar="N", help="Show the last N entries.")
    ] = 100,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new entries.")
    ] = False,
) -> None:
    """Show recent decisions and events.

    --json prints one array; with --follow it prints one object a line.
    """
    if lines < 0:
        raise BadInput("--lines takes 0 or more")
    invocation = Invocation(ctx)
    # Following needs the newest entry's id even when none is to be shown.
    newest = invocation.client.log(0, min(max(lines, 1), MAX_LOG_ENTRIES))
    shown = newest if lines else []
    if invocation.json and not follow:
        output.say_json(shown)
        return
    _show_entries(shown, invocation.json)
    if follow:
        _follow(invocation, newest[-1].id if newest else 0)


def _report_leftover_guard(invocation: Invocation) -> LeftoverGuard | None:
    """For when no daemon can say."""
    from turnout.firewall import leftover

    if left := leftover.leftover_guard(control_socket().parent):
        if invocation.json:
            output.say_json({"leftover_guard": left, "warnings": [leftover.WARNINGS[left]]})
        output.warn(leftover.WARNINGS[left])
    return left


def _settle_leftover_guard(current: Status) -> None:
    """Under sudo this process can see what a daemon without root could only suspect."""
    from turnout.firewall import leftover

    left = current.leftover_guard = leftover.leftover_guard(control_socket().parent)
    current.warnings = [each for each in current.warnings if each != leftover.WARNINGS["possible"]]
    current.warnings += [leftover.WARNINGS[left]] if left else []


def _close(invocation: Invocation, ids: list[int]) -> None:
    outcome = invocation.client.call(routes.CLOSE_FLOWS, FlowIds(ids))
    if not outcome.closed:
        raise Failure("no such flow is open; see `turnout flows`")
    if invocation.json:
        output.say_json(outcome)
    else:
        output.say(f"Closed {output.count(outcome.closed, 'flow')}.")


def _follow(invocation: Invocation, after: int) -> None:
    client = invocation.client
    started = client.status().started
    while True:
        sys.stdout.flush()
        time.sleep(POLL_SECONDS)
        if (latest_start := client.status().started) != started:
            output.warn("the daemon restarted")
            started, after = latest_start, 0
        if entries := client.log(after, MAX_LOG_ENTRIES):
            if missed := entries[-1].id - after - len(entries):
                output.warn(f"the log overflowed; entries missed: {missed}")
            _show_entries(entries, invocation.json)
            after = entries[-1].id


def _show_entries(entries: list[LogEntry], as_json: bool) -> None:
    for entry in entries:
        if as_json:
            output.say_json(entry)
        else:
            moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
            output.say(f"{moment}  {entry.level:<7}  {entry.message}")


def _show_status(current: Status, whole: bool) -> int:
    """Returns how many lines it took."""
    nodes = {node.name: node for node in current.nodes}
    shown = current.nodes
    if len(shown) > MAX_NODE_LINES:
        shown = sorted(shown, key=lambda node: (not node.selected, node.kind == "node", node.up))
    node_lines = [_node_line(node, nodes) for node in shown]
    accounts = list(filter(None, map(_account_line, current.subscriptions)))
    listeners = list(map(_listener_line, current.listeners))
    if not whole:
        if len(node_lines) > MAX_NODE_LINES:
            node_lines[MAX_NODE_LINES - 1 :] = [_node_totals(current.nodes)]
        if len(listeners) > MAX_LISTENER_LINES:
            listeners = ["; ".join(listeners)]
        accounts = _shortened(accounts, MAX_ACCOUNT_LINES)
    output.say(
        f"Turnout {current.version} is running (pid {current.pid}, up {_age(current.started)})."
    )
    counts = current.flows
    concerns: list[Concern | State] = [*current.state.concerns] or [current.state]
    profile = f" in profile {current.profile}" if current.profile else ""
    sections = {
        "state": [f"{each.headline}. {each.detail}" for each in concerns if each.headline],
        "config": [current.config],
        "rules": [f"{current.rules}{profile}"],
        "mode": [output.policy(current.enabled, current.mode)],
        "nodes": node_lines or ["none; add one with `turnout node add`"],
        "accounts": accounts,
        "listening": listeners or ["nowhere"],
        "gateway": ["on" if current.gateway else "off"],
        "kill switch": [current.kill_switch + _LEFT_BEHIND[current.leftover_guard]],
        "firewall": _kernel_lines(current.kernel) if current.kernel else [],
        "flows": [
            f"{counts.open} open, {counts.total} in all, {counts.refused} refused, "
            f"{counts.nameless} without the name that a rule needed",
            *([_RELAYED_ONLY] if current.gateway else []),
        ],
    }
    output.table(
        (
            [heading if index == 0 else "", line]
            for heading, lines in sections.items()
            for index, line in enumerate(lines)
        ),
        indent="  ",
    )
    return 1 + sum(map(len, sections.values()))


def _shortened(lines: list[str], most: int | None) -> list[str]:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"and {len(lines) - most + 1} more; see `turnout status --all`"]


def _account_line(subscription: SubscriptionStatus) -> str:
    from turnout.control.accounts import describe_account

    notices = " / ".join(subscription.notices)
    if len(notices) > MAX_NOTICE_WIDTH:
        notices = notices[:MAX_NOTICE_WIDTH] + "..."
    said = "; ".join(
        filter(None, [describe_account(subscription), notices and f"notice: {notices}"])
    )
    return said and f"{subscription.name}: {said}"


def _node_totals(nodes: list[NodeStatus]) -> str:
    def total(noun: str, some: list[NodeStatus]) -> str:
        down = sum(not each.up for each in some)
        return output.count(len(some), noun) + (f" ({down} down)" if down else "")

    servers = total("node", [node for node in nodes if node.kind == "node"])
    groups = total("group", [node for node in nodes if node.kind != "node"])
    return f"in all {servers} and {groups}; see `turnout node list`"


def _kernel_lines(kernel: KernelStatus) -> list[str]:
    tables = [
        name for name, held in (("steering", kernel.steering), ("guard", kernel.guard)) if held
    ]
    lines = [
        f"tables in the kernel: {', '.join(tables) or 'none'}",
        f"bypassed: {kernel.bypass_addresses} learned from DNS, "
        f"{output.count(kernel.bypass_ranges, 'range')} from rules",
    ]
    if kernel.contested:
        lines.append(f"shared by names that disagree: {', '.join(kernel.contested[-5:])}")
    return lines


def _node_line(node: NodeStatus, nodes: dict[str, NodeStatus]) -> str:
    selected = " (selected)" if node.selected else ""
    return (
        f"{label(node.name, nodes)}{selected}: {node.description}; {output.node_state(node, nodes)}"
    )


def _listener_line(listener: Listener) -> str:
    place = show_endpoint(listener.address, listener.port)
    return f"{listener.kind} on {place} ({', '.join(listener.transports)})"


def _flow_row(flow: FlowInfo) -> list[str]:
    return [
        str(flow.id),
        _age(flow.started),
        f"{flow.ingress}/{flow.transport}",
        flow.client,
        show_endpoint(flow.name or flow.address or "?", flow.port),
        output.route(flow.action, flow.node) + (" (kernel)" if flow.carrier == "kernel" else ""),
        str(flow.rule or "-"),
        output.size(flow.sent),
        output.size(flow.received),
    ]


def _age(started: float) -> str:
    return output.span(time.time() - started)
