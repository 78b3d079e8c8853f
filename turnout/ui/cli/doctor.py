"""`doctor`: what is missing or in the way."""

import typer

from turnout.config.paths import state_dir
from turnout.ui.cli import advice, output
from turnout.ui.cli.framework import CONFIG_OPTION, Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


@app.command(cls=Command, epilog=examples("sudo turnout doctor", "turnout doctor --json"))
def doctor(ctx: typer.Context) -> None:
    """Name what is missing or in the way, and how to fix it.

    Changes nothing, and works with no daemon or a broken configuration. Exits with status 1 if
    it finds a problem; warnings leave the status 0.
    """
    from turnout.system.doctor import examine

    invocation = Invocation(ctx)
    path = invocation.config_path
    findings = examine(path, CONFIG_OPTION in ctx.meta, state_dir(), invocation.client)
    problems = sum(finding.level == "problem" for finding in findings)
    if invocation.json:
        output.say_json({"ok": not problems, "config": str(path), "findings": findings})
    else:
        for finding in findings:
            output.say(f"{finding.level} ({finding.check}): {finding.cause}")
            output.say(f"  fix: {finding.fix}")
        verdict = f"{output.count(problems, 'problem')} found" if problems else "Nothing in the way"
        output.say(f"{verdict}.")
        advice.hint_at_sudo(*(finding.fix for finding in findings))
    if problems:
        raise typer.Exit(1)
