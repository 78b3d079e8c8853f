"""`check`: validates the configuration without running it."""

from typing import TYPE_CHECKING

import typer

from turnout.config.errors import ConfigError
from turnout.ui.cli import gone_apps, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.model import Config

app = new_app()


@app.command(cls=Command, epilog=examples("turnout check", "turnout check --config new.yaml"))
def check(ctx: typer.Context) -> None:
    """Validate the configuration file.

    Exits with status 2 on an error. Warnings, such as a rule that an earlier one shadows, leave
    the status 0.
    """
    from turnout.config.compiled import build_classifier, config_warnings
    from turnout.control.outline import outline_of
    from turnout.upstream.installed import unusable_nodes

    invocation = Invocation(ctx)
    path = invocation.config_path
    report = {"config": str(path), "valid": False, "errors": [], "warnings": [], "notes": []}
    try:
        config = invocation.load(must_exist=True)
        build_classifier(config)
    except ConfigError as error:
        if invocation.json:
            output.say_json(report | {"errors": str(error).splitlines()})
        raise
    warnings, notes = list(config_warnings(config)), _notes(config)
    warnings += [
        f"node {name} is down: {why}" for name, why in unusable_nodes(config.nodes).items()
    ]
    warnings += gone_apps.warnings(outline_of(config))
    if invocation.json:
        output.say_json(report | {"valid": True, "warnings": warnings, "notes": notes})
    else:
        rules = output.count(len(config.active.rules), "rule")
        output.say(f"{path} is valid: {rules}, {output.count(len(config.nodes), 'node')}.")
        for note in notes:
            output.say(note)
    output.warn(*warnings)


def _notes(config: "Config") -> list[str]:
    if any(profile.engines for profile in (config.split_tunnel, *config.profiles.values())):
        return ["`engines` blocks apply to exports only; the daemon does not route by them."]
    return []
