"""`import`: another tool's configuration, as nodes and rules with the same meaning."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from turnout.core.errors import BadInput
from turnout.ui.cli import editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation, at_terminal, label_of, read_input

if TYPE_CHECKING:
    from turnout.convert.importing.findings import Existing, Findings
    from turnout.convert.importing.plan import Plan

MAX_RULES_SHOWN = 200

app = new_app()


@app.command(
    "import",
    cls=Command,
    epilog=examples(
        "turnout import config.json --dry-run",
        "turnout import clash.yaml --skip-unsupported --profile clash",
        "turnout import wg0.conf",
    ),
)
def import_config(
    ctx: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE|-", help="The file, or - for stdin.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be done, and write nothing.")
    ] = False,
    skip: Annotated[
        bool, typer.Option("--skip-unsupported", help="Leave out what cannot be carried over.")
    ] = False,
    profile: Annotated[
        str | None, typer.Option("--profile", metavar="NAME", help="The profile for the rules.")
    ] = None,
) -> None:
    """Import an Xray, sing-box or Clash configuration, or a wg-quick file.

    The rules go into the active profile if it has none, and otherwise into a new one that becomes
    active. If a part cannot be carried over, it is named and nothing is written.
    """
    from turnout.convert.importing.detection import MAX_FILE_BYTES, read_foreign
    from turnout.convert.importing.plan import make_plan

    invocation = Invocation(ctx)
    if "://" in file:
        raise BadInput("import takes a file; `turnout node add` takes a link")
    path = label_of(file)
    tool, found = read_foreign(read_input(file, MAX_FILE_BYTES), path, _existing(invocation))
    plan = make_plan(found, profile, tool.lower())
    report = _report(tool, found, plan)
    is_refused = bool(found.unsupported) and not skip
    if not invocation.json:
        _show(report, plan, path, skip)
    elif is_refused or dry_run:
        output.say_json(report | {"applied": False})
    if is_refused:
        lines = [f"{path}: {each['place']}: {each['reason']}" for each in report["unsupported"]]
        lines = [line.replace("\n", " ") for line in lines]
        lines.append("nothing was written; --skip-unsupported imports the rest")
        raise BadInput("\n".join(lines))
    if dry_run:
        output.hint("Nothing was written.")
        return
    if at_terminal() and not invocation.json:
        typer.confirm("Import it?", default=True, err=True, abort=True)
    editing.apply(invocation, *plan.edits, more=report | {"applied": True})


def _existing(invocation: Invocation) -> "Existing":
    from turnout.config.store import ConfigStore
    from turnout.control.outline import outline_of
    from turnout.convert.importing.findings import Existing

    path = invocation.config_path
    routes: dict[str, object]
    if not invocation.needs_daemon():
        config = ConfigStore(path).load()
        outline = outline_of(config)
        routes = {name: (group.listed, group.pick) for name, group in config.groups.items()}
        routes |= config.nodes
    else:
        outline = invocation.outline()
        routes = dict(outline.nodes)
    return Existing(outline.profiles, outline.active, outline.selected, routes)


def _report(tool: str, found: "Findings", plan: "Plan") -> dict[str, Any]:
    """Holds no secret: a list's URL and a DNS server's path may be one."""
    remarks = {"unsupported": found.unsupported, "not_needed": found.not_needed}
    return {
        "format": tool,
        "profile": plan.profile,
        "mode": plan.contents.mode,
        "selected": plan.selected,
        "nodes": found.descriptions,
        "groups": {n: {"nodes": g.nodes, "pick": g.pick} for n, g in found.groups.items()},
        "subscriptions": list(found.subscriptions),
        "lists": {each.name: "from a URL" if each.url else "a copy" for each in plan.lists},
        "dns": [*found.dns, *(f"names.{suffix}" for suffix in found.dns_names)],
        "rules": plan.contents.rules,
    } | {
        key: [remark._asdict() for remark in dict.fromkeys(listed)]
        for key, listed in (remarks | {"notes": found.notes}).items()
    }


def _show(report: dict[str, Any], plan: "Plan", path: Path, skip: bool) -> None:
    def section(title: str, rows: list[list[str]]) -> None:
        if rows:
            output.say(f"{title}:")
            output.table(rows, indent="  ")

    def remarks(key: str) -> list[list[str]]:
        return [[each["place"], each["reason"]] for each in report[key]]

    rules = plan.contents.rules
    output.say(f"{path} is for {report['format']}.")
    section("Nodes", [[*pair] for pair in report["nodes"].items()])
    section("Groups", [[n, g["pick"], ", ".join(g["nodes"])] for n, g in report["groups"].items()])
    section("Subscriptions", [[name] for name in report["subscriptions"]])
    section("Lists", [[*pair] for pair in report["lists"].items()])
    section("DNS servers, unless you have set them", [[f"dns.{key}"] for key in report["dns"]])
    section("Rules", [[str(n), rule] for n, rule in enumerate(rules[:MAX_RULES_SHOWN], 1)])
    if len(rules) > MAX_RULES_SHOWN:
        output.say(f"  ... and {len(rules) - MAX_RULES_SHOWN} more, which --json shows")
    output.say(f"Mode: {output.policy(True, plan.contents.mode)}")
    if plan.selected:
        output.say(f"Selected: {plan.selected}")
    output.say(f"Profile: {plan.profile}, {plan.placement}")
    section("Not needed", remarks("not_needed"))
    section("Notes", remarks("notes"))
    section("Skipped", remarks("unsupported") if skip else [])
