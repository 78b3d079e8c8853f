"""`web`: opens the web app, signed in."""

from typing import Annotated

import typer

from turnout.control import routes
from turnout.control.client import AccessDenied, NotRunning
from turnout.core.errors import BadInput, Failure
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


@app.command(
    cls=Command, epilog=examples("turnout web", "turnout web --print", "turnout web --sign-out")
)
def web(
    ctx: typer.Context,
    only_print: Annotated[
        bool, typer.Option("--print", "--no-open", help="Print the link, and open nothing.")
    ] = False,
    sign_out: Annotated[bool, typer.Option("--sign-out", help="Sign every browser out.")] = False,
    from_launcher: Annotated[bool, typer.Option("--from-launcher", hidden=True)] = False,
) -> None:
    """Open the web app in your browser, signed in.

    A link signs one browser in, within two minutes. With --json it is printed, not opened.
    """
    from turnout.ui.cli import opening

    invocation = Invocation(ctx)
    if sign_out:
        if only_print:
            raise BadInput("--sign-out makes no link, so it takes no --print")
        _sign_out(invocation)
        return
    try:
        url = _link(invocation)
    except Failure as error:
        if from_launcher:
            opening.show_problem(f"Turnout cannot open: {error}.")
        raise
    if invocation.json:
        output.say_json({"url": url})
    elif only_print:
        output.say(url)
    else:
        try:
            opening.open_privately(url)
        except Failure as error:
            if from_launcher:  # whose output goes to a log, which is no place for the link
                opening.notify(f"Turnout cannot open: {error}. Run `turnout web --print`.")
                raise
            output.hint(f"Open this link within two minutes, since {error}:")
            output.say(url)
        else:
            output.say(f"Opened {url.partition('#')[0]} in your browser.")


def _link(invocation: Invocation) -> str:
    try:
        return invocation.client.call(routes.WEB).url
    except NotRunning as error:
        raise NotRunning(f"{error}, or as a service with `sudo turnout service install`") from None
    except AccessDenied as error:
        raise AccessDenied(f"{error}; have your name added there, or use sudo") from None


def _sign_out(invocation: Invocation) -> None:
    signed_out = invocation.client.call(routes.WEB_SIGN_OUT)
    if invocation.json:
        output.say_json(signed_out)
    else:
        output.say(f"Signed {output.count(signed_out.sessions, 'browser')} out.")
