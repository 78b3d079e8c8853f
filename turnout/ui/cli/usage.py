"""`usage`: the lasting totals of traffic."""

import time
from typing import Annotated

import typer

from turnout.control import routes
from turnout.control.client import NotRunning
from turnout.control.messages import UsageKind, UsageQuery, UsageReport, UsageRow
from turnout.core.durations import parse_duration
from turnout.core.errors import BadInput
from turnout.storage.paths import state_dir
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

MAX_LINES = 20

app = new_app()


@app.command(cls=Command, epilog=examples("turnout usage", "turnout usage --by site --since 7d"))
def usage(
    ctx: typer.Context,
    by: Annotated[UsageKind, typer.Option(help="What each line stands for.")] = "device",
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="How far back, such as 12h or 7d.")
    ] = None,
    whole: Annotated[bool, typer.Option("--all", help="Show every line.")] = False,
) -> None:
    """Show lasting totals of traffic, direct and tunnelled apart."""
    if since is not None:
        try:
            parse_duration(since)
        except ValueError as error:
            raise BadInput(f"--since: {error}") from None
    invocation, query = Invocation(ctx), UsageQuery(by, since)
    try:
        report = invocation.client.call(routes.USAGE_TOTALS, query)
    except NotRunning:
        report = _stored(invocation, query)
    output.warn(*report.notes)
    if invocation.json:
        output.say_json(report)
    else:
        _show(report, whole)
    if not report.is_counting:
        output.hint("The history is off, so nothing is counted. `turnout history on` starts it.")


def _stored(invocation: Invocation, query: UsageQuery) -> UsageReport:
    from turnout.core.neighbour_table import NeighbourTable
    from turnout.monitoring.usage_store import TotalsStore, name_devices
    from turnout.router.devices import Devices

    config = invocation.load()
    report = TotalsStore(state_dir()).report(query, time.time(), {})
    report.is_counting = config.history
    name_devices(report, Devices(NeighbourTable(), lambda: config.devices).label_of)
    return report


def _show(report: UsageReport, whole: bool) -> None:
    if not report.rows:
        output.say("No traffic has been counted for that time.")
        return
    shown = report.rows if whole else report.rows[:MAX_LINES]
    heading = report.by.upper(), "TUNNELLED", "DIRECT", "TOTAL"
    output.table([heading, *map(_cells, [*shown, report.total])])
    output.say(f"Since {time.strftime('%Y-%m-%d %H:%M', time.localtime(report.since))}.")
    if hidden := len(report.rows) - len(shown):
        output.hint(f"The total includes {hidden} more, which --all shows.")


def _cells(row: UsageRow) -> tuple[str, ...]:
    return row.name, *map(output.size, (row.tunnelled, row.direct, row.bytes))
