"""`exec` and `portal`: programs that are started on a route of their own."""

import os
import shutil
import signal
import sys
from typing import Annotated

import typer

from turnout.core.durations import show_duration
from turnout.core.errors import Failure
from turnout.ui.cli import completion, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation
from turnout.ui.cli.protection import override_seconds

NOT_FOUND = 127
PORTAL_PAGE = "http://neverssl.com/"  # plain HTTP, which a portal can redirect

app = new_app()


@app.command(
    "exec",
    cls=Command,
    context_settings={"allow_interspersed_args": False},
    epilog=examples("turnout exec --via direct -- curl https://example.com"),
)
def execute(
    ctx: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    via: Annotated[
        str,
        typer.Option(
            metavar="ACTION",
            help="direct, block, tunnel or a node's name.",
            autocompletion=completion.actions,
        ),
    ],
) -> None:
    """Run one command, and all that it starts, on a chosen route whatever the rules say.

    It needs the gateway. The exit status is the command's.
    """
    program = shutil.which(command[0])
    if program is None:
        output.error(f"{command[0]}: command not found")
        raise typer.Exit(NOT_FOUND)
    Invocation(ctx).client.pin_command(via)
    sys.stdout.flush()
    if sys.platform != "win32":
        for inherited in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(inherited, signal.SIG_DFL)
    try:
        os.execv(program, command)
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}") from None


@app.command(
    cls=Command, epilog=examples("turnout portal", "turnout portal --browser chromium --for 10m")
)
def portal(
    ctx: typer.Context,
    page: Annotated[str, typer.Argument(metavar="[URL]", help="The page to open.")] = PORTAL_PAGE,
    browser: Annotated[
        str | None, typer.Option(metavar="PROGRAM", help="In place of $BROWSER or the first found.")
    ] = None,
    duration: Annotated[str, typer.Option("--for", metavar="DURATION")] = "5m",
) -> None:
    """Open a hotel's or airport's login page, and let nothing else out.

    Starts a browser with an empty profile. It alone goes direct, also in lockdown, and uses the
    network's own DNS. That ends when it is closed or the time is up.
    """
    from turnout.ui.cli.browser import find_browser, run_browser

    seconds, program = override_seconds(duration), find_browser(browser)
    opened = Invocation(ctx).client.open_portal(seconds)
    output.say(
        f"Only this browser goes direct, for {show_duration(seconds)} or until it is closed."
    )
    sys.stdout.flush()
    run_browser(program, page, opened.socks, seconds, dict(os.environ))
    output.say("The portal is closed.")
