"""`check` and `doctor`: find problems in the configuration and the machine, changing nothing."""

from typing import TYPE_CHECKING

import typer

from turnout.control import routes
from turnout.control.messages import CheckReport, CheckRequest, DoctorReport, Finding
from turnout.core.errors import BadInput, Failure
from turnout.storage.paths import SYSTEM_CONFIG, state_dir
from turnout.ui.cli import installed_apps, output
from turnout.ui.cli.capabilities import EngineOption, PlatformOption, one_of
from turnout.ui.cli.framework import CONFIG_OPTION, Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.model import Config

app = new_app()


@app.command(
    cls=Command,
    epilog=examples(
        "turnout check",
        "turnout check --config new.yaml",
        "turnout check --engine wireguard --platform android",
    ),
)
def check(ctx: typer.Context, engine: EngineOption = None, platform: PlatformOption = None) -> None:
    """Validate the configuration file, for Turnout or for an export to an engine.

    Exits with status 2 on an error. Warnings, such as a rule that an earlier one shadows, leave
    the status 0.
    """
    if engine is None and platform is not None:
        raise BadInput("--platform says where an engine runs, so it needs --engine")
    invocation = Invocation(ctx)
    judge = _by_daemon if invocation.needs_daemon() else _here
    try:
        report = judge(invocation, engine, platform)
    except BadInput as error:
        report = CheckReport(config=str(invocation.config_path), errors=str(error).splitlines())
    if invocation.json:
        output.say_json(report)
    elif report.valid:
        output.say(f"{report.config} is {report.summary}.")
        for note in report.notes:
            output.say(note)
    if not report.valid:
        raise BadInput("\n".join(report.errors))
    output.warn(*report.warnings)


def _by_daemon(invocation: Invocation, engine: str | None, platform: str | None) -> CheckReport:
    from turnout.convert.exporting.capabilities import ENGINES, PLATFORMS

    request = CheckRequest(
        None if engine is None else one_of(ENGINES, engine, "engine"),
        None if platform is None else one_of(PLATFORMS, platform, "platform"),
    )
    return invocation.client.call(routes.CHECK_CONFIG, request)


def _here(invocation: Invocation, engine: str | None, platform: str | None) -> CheckReport:
    from turnout.config.references import refuse_unseen_files
    from turnout.config.source import read_source

    config = invocation.load(must_exist=True)
    verdict, warnings, notes = (
        _for_turnout(config) if engine is None else _for_engine(config, engine, platform)
    )
    if config.path == SYSTEM_CONFIG:
        refuse_unseen_files(read_source(config.path).text, config.path)
    return CheckReport(
        config=str(invocation.config_path),
        valid=True,
        warnings=warnings,
        notes=notes,
        summary=f"{verdict}, {output.count(len(config.nodes), 'node')}",
    )


def _for_turnout(config: "Config") -> tuple[str, list[str], list[str]]:
    """The verdict, warnings and notes."""
    from turnout.config.compiled import build_classifier, config_warnings
    from turnout.config.host_support import require_host_support
    from turnout.control.outline import outline_of
    from turnout.upstream.engine.installed import unusable_nodes

    require_host_support(config)
    build_classifier(config)
    warnings = config_warnings(config)
    warnings += [
        f"node {name} is down: {why}" for name, why in unusable_nodes(config.nodes).items()
    ]
    warnings += installed_apps.warnings(outline_of(config))
    return f"valid: {output.count(len(config.active.rules), 'rule')}", warnings, _notes(config)


def _for_engine(
    config: "Config", engine: str, platform: str | None
) -> tuple[str, list[str], list[str]]:
    from turnout.ui.cli.export import prepare

    exporting = prepare(config, engine, platform, None)
    engine = engine.lower()
    target = engine if platform is None else f"{engine} on {platform}"
    rules = output.count(len(exporting.profile.rules), "rule")
    notes = [f"The profile's `engines.{engine}` block applies."] if exporting.has_own_block else []
    notes += filter(None, [exporting.requirement()])
    return f"valid for {target}: {rules}", exporting.warnings(), notes


def _notes(config: "Config") -> list[str]:
    if any(profile.engines for profile in (config.split_tunnel, *config.profiles.values())):
        return ["`engines` blocks apply to exports only; the daemon does not route by them."]
    return []


@app.command(cls=Command, epilog=examples("turnout doctor", "sudo turnout doctor --json"))
def doctor(ctx: typer.Context) -> None:
    """Name what is missing or in the way, and how to fix it.

    Changes nothing, and works with no daemon or a broken configuration. Exits with status 1 if
    it finds a problem; warnings leave the status 0.
    """
    invocation = Invocation(ctx)
    path = invocation.config_path
    findings = _findings(invocation, must_exist=CONFIG_OPTION in ctx.meta)
    problems = sum(finding.level == "problem" for finding in findings)
    if invocation.json:
        output.say_json(DoctorReport(not problems, str(path), findings))
    else:
        for finding in findings:
            output.say(f"{finding.level} ({finding.check}): {finding.cause}")
            output.say(f"  fix: {finding.fix}")
        verdict = f"{output.count(problems, 'problem')} found" if problems else "Nothing in the way"
        output.say(f"{verdict}.")
        output.hint_at_sudo(*(finding.fix for finding in findings))
    if problems:
        raise typer.Exit(1)


def _findings(invocation: Invocation, must_exist: bool) -> list[Finding]:
    """The daemon's, for a user who cannot read its file; else what this process can find."""
    if invocation.is_closed:
        try:
            daemon = invocation.own_daemon()
        except Failure:
            daemon = None  # the examination below reports why
        if daemon is not None:
            return invocation.client.call(routes.DOCTOR).findings
    from turnout.service.doctor import examine

    return examine(invocation.config_path, must_exist, state_dir(), invocation.client)
