"""`doctor`: what is missing or in the way."""

import typer

from turnout.config.paths import state_dir
from turnout.control import routes
from turnout.control.messages import DoctorReport, Finding
from turnout.core.errors import Failure
from turnout.ui.cli import output
from turnout.ui.cli.framework import CONFIG_OPTION, Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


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
