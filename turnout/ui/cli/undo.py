"""`undo`: takes back the last change of the configuration."""

from typing import Annotated

import typer

from turnout.control import routes
from turnout.ui.cli import editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


@app.command(cls=Command, epilog=examples("turnout undo", "turnout undo --show"))
def undo(
    ctx: typer.Context,
    show: Annotated[
        bool, typer.Option("--show", help="Only say what would be taken back.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Even if that discards an edit made by hand since.")
    ] = False,
    skip: Annotated[
        bool, typer.Option("--skip", help="Keep the last change, to reach the one before it.")
    ] = False,
) -> None:
    """Take back the last change of the configuration.

    Run it again for the change before that.
    """
    from turnout.config.edits import UndoRequest

    invocation = Invocation(ctx)
    live = invocation.own_daemon() is not None
    if not live:
        invocation.needs_daemon()
    if show:
        return _show(invocation, live)
    request = UndoRequest(force=force, skip=skip)
    if live:
        applied = invocation.client.call(routes.UNDO, request)
    else:
        applied = editing.undo_in_file(invocation.config_path, request)
    when = "now" if live else "at the next `turnout run`"
    headline = f"Updated {applied.config}; in effect {when}."
    return invocation.report(applied, f"No change to {applied.config}." if skip else headline, live)


def _show(invocation: Invocation, live: bool) -> None:
    from turnout.control.undo import preview_undo

    preview = (
        invocation.client.call(routes.NEXT_UNDO) if live else preview_undo(invocation.config_path)
    )
    if invocation.json:
        output.say_json(preview)
        return
    output.say(
        "`turnout undo` takes back:" if preview.token else "There is no change to take back."
    )
    for line in preview.summary:
        output.say(f"  {line}")
    output.warn(*preview.cautions)
    if preview.discards_hand_edit:
        output.warn("that would discard an edit made by hand since, so it needs --force")
