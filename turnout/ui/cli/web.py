"""`web` and `tui`: open the web app and the terminal UI."""

import os
import sys
import time
from typing import Annotated

import typer

from turnout.control import routes
from turnout.control.client import AccessDenied, NotRunning
from turnout.control.messages import Revocation
from turnout.core.errors import BadInput, Failure
from turnout.core.terminal import is_terminal
from turnout.storage.keys import keychain
from turnout.storage.private import is_encrypted
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


@app.command(
    cls=Command,
    epilog=examples(
        "turnout web", "turnout web --print", "turnout web --pair", "turnout web --sign-out"
    ),
)
def web(
    ctx: typer.Context,
    only_print: Annotated[
        bool, typer.Option("--print", "--no-open", help="Print the link, and open nothing.")
    ] = False,
    sign_out: Annotated[bool, typer.Option("--sign-out", help="Sign every browser out.")] = False,
    pair: Annotated[
        bool, typer.Option("--pair", help="Show a link and QR code that sign a LAN device in.")
    ] = False,
    pairings: Annotated[bool, typer.Option("--pairings", help="List the paired devices.")] = False,
    revoke: Annotated[
        str | None, typer.Option("--revoke", metavar="ID", help="Sign one paired device out.")
    ] = None,
    from_launcher: Annotated[bool, typer.Option("--from-launcher", hidden=True)] = False,
) -> None:
    """Open the web app in your browser, signed in.

    A link signs one browser in, within two minutes. With --json it is printed, not opened.
    """
    from turnout.ui.cli.web_opener import notify, open_privately, show_problem

    invocation = Invocation(ctx)
    if sum((sign_out, pair, pairings, revoke is not None)) > 1:
        raise BadInput("choose one of --pair, --pairings, --revoke and --sign-out")
    if pair:
        _pair(invocation, only_print)
        return
    if pairings:
        _list_pairings(invocation)
        return
    if revoke is not None:
        _revoke(invocation, revoke)
        return
    if sign_out:
        if only_print:
            raise BadInput("--sign-out makes no link, so it takes no --print")
        _sign_out(invocation)
        return
    try:
        url = _link(invocation)
    except Failure as error:
        if from_launcher:
            show_problem(f"Turnout cannot open: {error}.")
        raise
    if invocation.json:
        output.say_json({"url": url})
    elif only_print:
        output.say(url)
    else:
        try:
            open_privately(url)
        except Failure as error:
            if from_launcher:  # whose output goes to a log, which is no place for the link
                notify(f"Turnout cannot open: {error}. Run `turnout web --print`.")
                raise
            output.hint(f"Open this link within two minutes, since {error}:")
            output.say(url)
        else:
            output.say(f"Opened {url.partition('#')[0]} in your browser.")


def _link(invocation: Invocation) -> str:
    try:
        link = invocation.client.call(routes.WEB)
    except NotRunning as error:
        raise NotRunning(f"{error}, or as a service with `sudo turnout service install`") from None
    except AccessDenied as error:
        raise AccessDenied(f"{error}; have your name added there, or use sudo") from None
    output.warn(*link.warnings)
    return link.url


def _pair(invocation: Invocation, only_link: bool) -> None:
    link = invocation.client.call(routes.WEB_PAIR)
    if invocation.json:
        output.say_json(link)
    elif only_link:
        output.say(link.url)
    else:
        import segno

        segno.make_qr(link.url).terminal(compact=True)
        output.say(link.url)
        output.say("Scan the code or open the link on one device, within five minutes.")
        output.say("Its browser warns of the certificate. Go on if the SHA-256 fingerprint is")
        output.say(link.fingerprint)


def _list_pairings(invocation: Invocation) -> None:
    paired = invocation.client.call(routes.WEB_PAIRINGS)
    if invocation.json:
        output.say_json(paired)
        return
    now = time.time()
    rows = [
        (each.id, each.name, each.address, f"{output.span(max(now - each.last_seen, 0))} ago")
        for each in paired.devices
    ]
    if rows:
        output.table([("ID", "DEVICE", "ADDRESS", "LAST SEEN"), *rows])
    else:
        output.say("No device is paired. `turnout web --pair` pairs one.")
    if paired.problem:
        output.warn(paired.problem)
    else:
        output.say(f"Served at {', '.join(paired.urls)}")
        output.say(f"SHA-256 fingerprint {paired.fingerprint}")


def _revoke(invocation: Invocation, pairing: str) -> None:
    signed_out = invocation.client.call(routes.WEB_REVOKE, Revocation(pairing))
    if invocation.json:
        output.say_json(signed_out)
    else:
        output.say(f"Signed {pairing} out.")


def _sign_out(invocation: Invocation) -> None:
    signed_out = invocation.client.call(routes.WEB_SIGN_OUT)
    if invocation.json:
        output.say_json(signed_out)
    else:
        output.say(f"Signed {output.count(signed_out.sessions, 'browser')} out.")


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
    if not all(is_terminal(stream) for stream in (sys.stdin, sys.stdout, sys.stderr)):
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
