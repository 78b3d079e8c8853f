"""The `turnout` command: finds the subcommand and turns errors into exit statuses."""

import os
import re
import sys
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from turnout import __version__
from turnout.core.errors import BadInput, Failure
from turnout.storage.keys import keychain
from turnout.ui.cli import output
from turnout.ui.cli.framework import Group, examples, new_app

# Each command and the module whose `app` holds it, in the order of the help page.
COMMANDS = {
    "run": "lifecycle",
    "status": "reports",
    "flows": "reports",
    "log": "reports",
    "usage": "usage",
    "web": "web",
    "tui": "web",
    "reload": "lifecycle",
    "undo": "undo",
    "check": "check",
    "explain": "explain",
    "replay": "replay",
    "split-tunnel": "split_tunnel",
    "st": "split_tunnel",
    "profile": "profile",
    "network": "network",
    "suggest": "suggest",
    "history": "suggest",
    "node": "node",
    "list": "lists",
    "import": "importing",
    "export": "export",
    "capabilities": "capabilities",
    "apps": "apps",
    "devices": "devices",
    "gateway": "protection",
    "kill-switch": "protection",
    "system-proxy": "system_proxy",
    "confirm": "protection",
    "pause": "protection",
    "resume": "protection",
    "down": "protection",
    "exec": "launching",
    "portal": "launching",
    "config": "config",
    "backup": "backup",
    "restore": "backup",
    "doctor": "check",
    "service": "service",
}

FAILURE = 1
BAD_USAGE = 2
INTERRUPTED = 130

_LINK = re.compile(r"(?<=://)[^\s)]+")


class _Root(Group):
    """Imports only the module of the command that is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def declarer_of(self, name: str) -> typer.Typer:
        declarer: typer.Typer = import_module(f"turnout.ui.cli.{COMMANDS[name]}").app
        return declarer


app = new_app(cls=_Root, add_completion=True)


def _show_version(wanted: bool) -> None:
    if wanted:
        output.say(f"turnout {__version__}")
        raise typer.Exit


@app.callback(
    epilog=examples(
        "turnout run",
        "turnout node add home 'vless://...'",
        "turnout st add bank.example --via direct",
        "turnout explain bank.example",
    )
)
def turnout(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Send each connection direct, through a tunnel or nowhere, as your rules say."""


def run() -> NoReturn:
    output.prepare_streams()
    keychain.take_environment()
    try:
        status = _dispatch()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            output.error(f"cannot write the output: {error.strerror}")
        # Otherwise the interpreter tries the same bytes again on its way out, and complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = FAILURE
    sys.exit(status)


def _dispatch() -> int:
    try:
        return typer.main.get_command(app).main(prog_name="turnout", standalone_mode=False) or 0
    except typer.Abort:
        return INTERRUPTED
    except typer.TyperException as error:
        # The parser quotes the words that it did not expect, and one may be a share link.
        output.error(_LINK.sub("...", " ".join(error.format_message().split())))
        if context := getattr(error, "ctx", None):
            output.hint(f"Try `{context.command_path} --help`.")
        return error.exit_code
    except BadInput as error:
        output.error(output.with_flag(str(error)))
        return BAD_USAGE
    except UnicodeEncodeError:
        output.error("an argument is not valid UTF-8")
        return BAD_USAGE
    except Failure as error:
        output.error(str(error))
        output.hint_at_sudo(str(error))
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        output.error(f"{place}{error.strerror or error}")
    except Exception as error:
        output.error(f"internal error: {_locate(error)}")
    return FAILURE


def _locate(error: Exception) -> str:
    """Enough for a bug report. The message is left out, since it may quote a secret."""
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
