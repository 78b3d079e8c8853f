"""`replay`: what the rules would do with the traffic in a capture."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.config.errors import ConfigError
from turnout.core.addresses import show_endpoint
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.replay.run import FlowRow, Outcome, Report, Routing, Total

_COLUMNS = ("FLOWS", "BYTES", "NO NAME")

app = new_app()


@app.command(
    cls=Command,
    epilog=examples(
        "turnout replay day.pcap",
        "turnout replay day.pcapng.gz --against new.yaml",
        "turnout replay day.pcap --flows --json",
    ),
)
def replay(
    ctx: typer.Context,
    capture: Annotated[
        Path, typer.Argument(metavar="CAPTURE", help="A pcap or pcapng file, gzipped or not.")
    ],
    against: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Show what this configuration would change."),
    ] = None,
    flows: Annotated[bool, typer.Option("--flows", help="List every flow too.")] = False,
) -> None:
    """Run a packet capture through the rules, offline.

    Reports flows and bytes by action and by rule. Needs no daemon and no root.
    """
    from turnout.config.store import ConfigStore
    from turnout.replay import run

    invocation = Invocation(ctx)
    invocation.require_file("replay loads the configuration's lists itself")
    config = invocation.load()
    if against is not None and not against.exists():
        raise ConfigError.at(against, None, "no such file")
    other = None if against is None else ConfigStore(against.absolute()).load()
    report = run.replay(capture, config, other, flows)
    if invocation.json:
        output.say_json(report)
    else:
        _show(report)
    output.warn(*report.warnings)


def _show(report: "Report") -> None:
    output.say(
        f"{report.capture}: {output.count(report.packets, 'packet')}, "
        f"{output.count(report.routing.total.flows, 'flow')}, "
        f"{output.count(report.dns_answers, 'DNS answer')} "
        f"({report.packets_per_second:,} packets/s)"
    )
    if apart := report.skipped["not_ip"] + report.skipped["icmp"]:
        output.say(f"In no flow: {output.count(apart, 'packet')} (not IP, or ICMP other than ping)")
    if report.flows:
        output.say()
        heading = ["TIME", "PROTO", "FROM", "TO", "NAME", "BYTES", "ROUTE", "RULE"]
        heading += ["WOULD BECOME"] if report.against else []
        output.table([heading, *(_flow(row, report.flows[0].time) for row in report.flows)])
    _show_routing("Before" if report.against else "Routes", report.routing)
    if report.against and report.changed:
        _show_routing("After", report.against)
        output.say()
        changed = report.changed
        if not changed.flows:
            output.say("No flow would change its route.")
            return
        output.say(f"{output.count(changed.flows, 'flow')} ({changed.bytes:,} bytes) would change:")
        rows = [
            (_summary(each.before), _summary(each.after), *_numbers(each), ", ".join(each.examples))
            for each in report.changes or ()
        ]
        output.table([("BEFORE", "AFTER", *_COLUMNS, "SUCH AS"), *rows], "  ")


def _show_routing(label: str, routing: "Routing") -> None:
    output.say()
    output.say(f"{label} ({routing.config}):")
    totals = routing.actions | {"total": routing.total}
    actions = [(action, *_numbers(total)) for action, total in totals.items()]
    output.table([("ACTION", *_COLUMNS), *actions], "  ")
    if routing.rules:
        output.say()
        rules = [
            (_rule(r.outcome), output.route(*r.outcome.route), *_numbers(r)) for r in routing.rules
        ]
        output.table([("RULE", "ROUTE", *_COLUMNS), *rules], "  ")


def _flow(row: "FlowRow", first: float) -> list[str]:
    cells = [
        f"{row.time - first:.3f}",
        row.protocol,
        show_endpoint(row.source, row.source_port) if row.port else row.source,
        show_endpoint(row.address, row.port) if row.port else row.address,
        row.name or "-",
        f"{row.sent + row.received:,}",
        output.route(*row.outcome.route),
        str(row.outcome.rule or row.outcome.reason),
    ]
    if row.against:
        cells.append("" if row.against.route == row.outcome.route else _summary(row.against))
    return cells


def _numbers(total: "Total") -> tuple[str, ...]:
    return f"{total.flows:,}", f"{total.bytes:,}", f"{total.nameless:,}"


def _rule(outcome: "Outcome") -> str:
    return f"{outcome.rule}: {outcome.rule_text}" if outcome.rule else f"({outcome.reason})"


def _summary(outcome: "Outcome") -> str:
    cause = f"rule {outcome.rule}" if outcome.rule else outcome.reason
    return f"{output.route(*outcome.route)}, {cause}"
