"""`import`: another tool's configuration, as nodes and rules with the same meaning."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from turnout.control.messages import ExplainQuery, Explanation
from turnout.core.errors import BadInput
from turnout.ui.cli import editing, fetching, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation, at_terminal, label_of, read_input

if TYPE_CHECKING:
    from turnout.config.model import Config
    from turnout.convert.importing.findings import Existing, Findings
    from turnout.convert.importing.plan import Plan

MAX_RULES_SHOWN = 200
MAX_MEMBERS_SHOWN = 6
SAMPLES = ("www.google.com", "www.netflix.com", "www.baidu.com", "example.org", "192.168.1.1")

_GROUP_KEYS = ("nodes", "pick", "title", "match", "exclude", "every", "tolerance", "selected")

app = new_app()


@app.command(
    "import",
    cls=Command,
    epilog=examples(
        "turnout import config.json --dry-run",
        "turnout import clash.yaml --skip-unsupported --profile clash",
        "turnout import https://provider.example/clash.yaml",
        "turnout import wg0.conf",
    ),
)
def import_config(
    ctx: typer.Context,
    file: Annotated[
        str, typer.Argument(metavar="FILE|URL", help="The file, its URL, or - for stdin.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be done, and write nothing.")
    ] = False,
    skip: Annotated[
        bool, typer.Option("--skip-unsupported", help="Leave out what cannot be carried over.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Import it even if it would block everything.")
    ] = False,
    profile: Annotated[
        str | None, typer.Option("--profile", metavar="NAME", help="The profile for the rules.")
    ] = None,
) -> None:
    """Import a Clash, sing-box, Xray or v2rayN configuration, a wg-quick file or share links.

    The rules go into the active profile if it has none, and otherwise into a new one that becomes
    active. If a part cannot be carried over, it is named and nothing is written.
    """
    from turnout.convert.importing.detection import MAX_FILE_BYTES, read_foreign
    from turnout.convert.importing.plan import make_plan

    invocation = Invocation(ctx)
    if url := file if "://" in file else None:
        path = _label_of_url(url)
        data = fetching.fetch_url(invocation, url, MAX_FILE_BYTES)
    else:
        path, data = label_of(file), read_input(file, MAX_FILE_BYTES)
    tool, found = read_foreign(data, path, _existing(invocation), url)
    plan = make_plan(found, profile, tool.lower())
    report = _report(tool, found, plan)
    if not invocation.json:
        _show(report, plan, path, skip)
    if objections := _objections(report, path, skip, force):
        if invocation.json:
            output.say_json(report | {"applied": False})
        raise BadInput("\n".join(line.replace("\n", " ") for line in objections))

    def samples() -> list[dict[str, Any]]:
        explained = _try_out(invocation, plan) if dry_run else _explain(invocation)
        return [_sample(each, found) for each in explained]

    def outcome() -> dict[str, object]:
        return report | {"applied": not dry_run, "samples": samples()} if invocation.json else {}

    is_attended = at_terminal() and not invocation.json
    if dry_run:
        if invocation.json:
            output.say_json(outcome())
        output.hint("Nothing was written.")
    else:
        if is_attended:
            typer.confirm("Import it?", default=True, err=True, abort=True)
        editing.apply(invocation, *plan.edits, more=outcome)
        for transfer in fetching.fetch(invocation, [], only_missing=True) if is_attended else ():
            if transfer.error:
                output.warn(f"{transfer.name} cannot be fetched: {transfer.error}")
            else:
                output.say(f"Fetched {transfer.name}.")
    if plan.blocks_everything:
        output.warn("these rules block everything, or all that they do not name")
    if not invocation.json:
        _show_samples(samples(), dry_run)


def _label_of_url(url: str) -> Path:
    """Its host alone, since the rest may be a secret."""
    from turnout.config.urls import parse_url

    try:
        return Path(parse_url(url).host)
    except ValueError:
        raise BadInput(
            "import takes a file or a web URL; `turnout node add` takes a link"
        ) from None


def _objections(report: dict[str, Any], path: Path, skip: bool, force: bool) -> list[str]:
    lines = [] if skip else [f"{path}: {r['place']}: {r['reason']}" for r in report["unsupported"]]
    if report["blocks_everything"] and not force:
        has_nodes = report["nodes"] or report["subscriptions"]
        why = "" if has_nodes else ", since it has no usable node or subscription"
        lines.append(f"{path}: it would block everything, or all that no rule names{why}")
        flags = "--force" if skip or not report["unsupported"] else "--skip-unsupported --force"
        lines.append(f"nothing was written; mend the file, or insist with {flags}")
    elif lines:
        lines.append("nothing was written; --skip-unsupported imports the rest")
    return lines


def _existing(invocation: Invocation) -> "Existing":
    from turnout.config.store import ConfigStore
    from turnout.control.outline import outline_of
    from turnout.convert.importing.findings import Existing

    routes: dict[str, object]
    if not invocation.needs_daemon():
        config = ConfigStore(invocation.config_path).load()
        outline, is_locked_down = outline_of(config), config.kill_switch == "lockdown"
        routes = {n: (g.listed, g.pick, g.match, g.exclude) for n, g in config.groups.items()}
        routes |= {name: (node, config.vias.get(name)) for name, node in config.nodes.items()}
        routes |= {name: each.url or each.file for name, each in config.subscriptions.items()}
    else:
        outline = invocation.outline()
        routes = dict(outline.nodes)
        is_locked_down = invocation.client.status().kill_switch == "lockdown"
    profiles, selected = outline.profiles, outline.selected
    return Existing(profiles, outline.active, selected, routes, outline.lists, is_locked_down)


def _explain(invocation: Invocation) -> list[Explanation]:
    if not invocation.own_daemon():
        return _explain_offline(invocation.load())
    outcomes = invocation.client.explain([ExplainQuery(each, resolve=False) for each in SAMPLES])
    return [each.explanation for each in outcomes if each.explanation]


def _explain_offline(config: "Config") -> list[Explanation]:
    from turnout.router.standalone import OfflineExplainer

    with OfflineExplainer(config) as explainer:
        return explainer.explain([ExplainQuery(each, resolve=False) for each in SAMPLES])


class _Withdrawn(Exception):
    """Ends an edit before it is written."""


def _try_out(invocation: Invocation, plan: "Plan") -> list[Explanation]:
    """Where the samples would go. It takes a file that this user may edit."""
    from turnout.config.edits import EditRequest
    from turnout.config.store import ConfigStore

    path, explained = invocation.config_path, []
    if not invocation.needs_daemon() and os.access(path.parent, os.W_OK):
        with suppress(_Withdrawn), ConfigStore(path).edit(EditRequest(plan.edits)) as edited:
            explained = _explain_offline(edited.config)
            raise _Withdrawn
    return explained


def _sample(explained: Explanation, found: "Findings") -> dict[str, Any]:
    condition, _, action = (explained.rule_text or "").rpartition(" -> ")
    group = found.default if action in ("", "tunnel") else action
    sets = re.findall(r"\b(?:list|geosite|geoip|asn):\S+", condition)
    is_guess = any(name in note and "fetched" in note for name in sets for note in explained.notes)
    return {
        "target": explained.target,
        "action": explained.action,
        "node": explained.node,
        "group": group if group in found.groups and explained.reason != "private" else None,
        "rule": explained.rule,
        "waits_for_lists": is_guess,
    }


def _reason(sample: dict[str, Any]) -> str:
    rule = f"by rule {sample['rule']}" if sample["rule"] else "by default"
    return f"{rule}, in the group {sample['group']}" if sample["group"] else rule


def _show_samples(samples: list[dict[str, Any]], dry_run: bool) -> None:
    if not samples:
        return
    if any(each["waits_for_lists"] for each in samples):
        output.say(
            "Until a list is fetched, whatever it might hold takes the most protective route; "
            "`turnout list update` fetches them."
        )
    output.say(f"Where traffic {'would go' if dry_run else 'goes now'}:")
    rows = [
        [
            each["target"],
            output.route(each["action"], each["node"]),
            "until the lists are fetched" if each["waits_for_lists"] else _reason(each),
        ]
        for each in samples
    ]
    output.table(rows, indent="  ")


def _report(tool: str, found: "Findings", plan: "Plan") -> dict[str, Any]:
    """Holds no secret: a list's URL and a DNS server's path may be one."""
    remarks = {"unsupported": found.unsupported, "not_needed": found.not_needed}
    return {
        "format": tool,
        "profile": plan.profile,
        "mode": plan.contents.mode,
        "selected": plan.selected,
        "nodes": found.descriptions,
        "groups": {
            name: {key: getattr(group, key) for key in _GROUP_KEYS}
            for name, group in found.groups.items()
        },
        "subscriptions": list(found.subscriptions),
        "lists": {each.name: "from a URL" if each.url else "a copy" for each in plan.lists},
        "geodata": list(plan.geodata),
        "dns": [
            *found.dns,
            *(f"names.{key}" for key in found.dns_names),
            *(f"hosts.{name}" for name in found.dns_hosts),
            *(["ipv6"] if found.dns_ipv6 is not None else []),
        ],
        "kill_switch": found.kill_switch,
        "rules": plan.contents.rules if found.has_rules else [],
        "blocks_everything": plan.blocks_everything,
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
        places: dict[str, list[str]] = {}
        for each in report[key]:
            places.setdefault(each["reason"], []).append(each["place"])
        if key != "not_needed":
            return [[place, reason] for reason, listed in places.items() for place in listed]
        return [[f"{reason}: {', '.join(listed)}"] for reason, listed in places.items()]

    def members(names: list[str]) -> str:
        more = len(names) - MAX_MEMBERS_SHOWN
        return ", ".join(names[:MAX_MEMBERS_SHOWN]) + (f" and {more} more" if more > 0 else "")

    rules, tool = report["rules"], report["format"]
    output.say(f"{path} {'holds' if tool == 'share links' else 'is for'} {tool}.")
    section("Nodes", [[*pair] for pair in report["nodes"].items()])
    groups = [
        [
            name,
            each["pick"],
            members(each["nodes"]) + ", filtered" * bool(each["match"] or each["exclude"]),
        ]
        for name, each in report["groups"].items()
    ]
    section("Groups", groups)
    section("Subscriptions", [[name] for name in report["subscriptions"]])
    section("Lists", [[*pair] for pair in report["lists"].items()])
    section("The original's geodata, unless you have set it", [[k] for k in report["geodata"]])
    section("DNS settings, unless you have set them", [[f"dns.{key}"] for key in report["dns"]])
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
