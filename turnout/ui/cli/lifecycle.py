"""`run` and `reload`."""

from typing import Annotated

import typer

from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


@app.command(cls=Command, epilog=examples("turnout run", "turnout run --config work.yaml -v"))
def run(
    ctx: typer.Context,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print more detail.")] = False,
) -> None:
    """Run the daemon in the foreground.

    Prints a line with the word "ready" once it carries traffic, and stops on Ctrl-C. Writes a
    commented configuration file if there is none.
    """
    from turnout.daemon.main import run as run_daemon

    run_daemon(Invocation(ctx).config_path, verbose)


@app.command(cls=Command, epilog=examples("turnout check && turnout reload"))
def reload(ctx: typer.Context) -> None:
    """Make the daemon read its file again.

    Only flows whose route changes are ended. A file with an error is refused whole, and the
    previous configuration keeps running.
    """
    invocation = Invocation(ctx)
    applied = invocation.client.reload()
    invocation.warn_if_other_file(applied.config)
    invocation.report(applied, f"Reloaded {applied.config}.", live=True)
