"""`tui`: the terminal UI."""

import os
import sys

import typer

from turnout.core.errors import BadInput, Failure
from turnout.storage.keys import keychain
from turnout.storage.private import is_encrypted
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


@app.command(cls=Command, epilog=examples("turnout tui", "ssh -t router.lan turnout tui"))
def tui(ctx: typer.Context) -> None:
    """Watch flows, and edit rules, apps, nodes and profiles, in the terminal.

    All but the live views work with the daemon stopped. Press ? in it for the keys.
    """
    invocation = Invocation(ctx)
    if invocation.json:
        raise BadInput("`turnout tui` prints no JSON; try `turnout status --json`")
    _require_terminal()
    path = invocation.config_path
    if (
        not os.path.exists(path) or is_encrypted(path)
    ) and not invocation.own_daemon_if_reachable():
        _open_file(invocation)
    keychain.may_ask = False  # a prompt would fight the screen for the keyboard

    from turnout.ui.tui.app import TurnoutApp
    from turnout.ui.tui.backend import Backend

    screen = TurnoutApp(Backend(path, invocation.client))
    screen.run(mouse=False)  # which leaves selecting and copying to the terminal
    if screen.crash:
        raise screen.crash


def _require_terminal() -> None:
    if not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        raise Failure(
            "`turnout tui` needs a terminal; over SSH use `ssh -t`, "
            "and in a script `turnout status` or `turnout flows`"
        )
    if os.environ.get("TERM") == "dumb":
        raise Failure("`turnout tui` needs a terminal that can move its cursor, but TERM is dumb")


def _open_file(invocation: Invocation) -> None:
    """Asks for a passphrase now, and refuses a --config that is a typo."""
    from turnout.config.source import read_content

    if os.path.exists(invocation.config_path):
        read_content(invocation.config_path)
    else:
        invocation.load()
