"""`gateway`, `kill-switch`, `confirm`, `pause`, `resume` and `down`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.config.host_support import HAS_HOST
from turnout.core.durations import parse_duration
from turnout.core.errors import BadInput, Failure, NeedsRoot
from turnout.ui.cli import editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.edits import Edit, SetGateway, SetKillSwitch

app = new_app()

RevertAfter = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Undo it after this long, unless you confirm it."),
]


def _choice(metavar: str, choices: Sequence[str]) -> object:
    return typer.Argument(metavar=metavar, autocompletion=lambda: list(choices))


@app.command(
    cls=Command,
    epilog=examples(
        "turnout gateway on",
        "turnout gateway on --lan eth1",
        "turnout gateway on --revert-after 60s",
    ),
)
def gateway(
    ctx: typer.Context,
    state: Annotated[str, _choice("on|off", ("on", "off"))],
    revert_after: RevertAfter = None,
    lan: Annotated[
        list[str] | None,
        typer.Option(metavar="LINK", help="Serve the hosts on this link too. Repeatable."),
    ] = None,
    no_lan: Annotated[bool, typer.Option("--no-lan", help="Serve no link's hosts.")] = False,
) -> None:
    """Capture every program on this machine, or only those that use the proxy ports.

    The daemon must run as root.
    """
    from turnout.config.edits import SetGateway, SetLan

    if state.lower() not in ("on", "off"):
        raise BadInput(f"the gateway is on or off, not {state!r}")
    if lan and no_lan:
        raise BadInput("give --lan or --no-lan, not both")
    links = [SetLan(lan or [])] if lan or no_lan else []
    if links and revert_after:
        raise BadInput("--revert-after cannot undo a change of the LAN: make that on its own")
    _switch(Invocation(ctx), SetGateway(state.lower() == "on"), revert_after, *links)


@app.command(
    "kill-switch",
    cls=Command,
    epilog=examples("turnout kill-switch on", "turnout kill-switch lockdown --revert-after 2m"),
)
def kill_switch(
    ctx: typer.Context,
    mode: Annotated[str, _choice("off|on|lockdown", ("off", "on", "lockdown"))],
    revert_after: RevertAfter = None,
) -> None:
    """Choose what may pass when Turnout is not there to decide.

    on: after a crash, only known direct traffic passes. lockdown: only private traffic ever goes
    direct, even after a stop. The daemon must run as root.
    """
    from turnout.config.edits import SetKillSwitch

    match mode.lower():
        case "off" | "on" | "lockdown" as chosen:
            _switch(Invocation(ctx), SetKillSwitch(chosen), revert_after)
        case _:
            raise BadInput(f"the kill switch is off, on or lockdown, not {mode!r}")


@app.command(
    cls=Command, epilog=examples("turnout gateway on --revert-after 60s", "turnout confirm")
)
def confirm(ctx: typer.Context) -> None:
    """Keep a switch that was made with --revert-after, and write it to the file."""
    invocation = Invocation(ctx)
    applied = invocation.client.confirm()
    invocation.report(applied, f"Updated {applied.config}; it stays in effect.", live=True)


@app.command(cls=Command, epilog=examples("turnout pause 5m", "turnout resume"))
def pause(ctx: typer.Context, duration: Annotated[str, typer.Argument(metavar="DURATION")]) -> None:
    """Let this machine's traffic out directly, unprotected, for a while.

    Hosts on the LAN and containers keep following the rules.
    """
    invocation = Invocation(ctx)
    invocation.report(invocation.client.pause(override_seconds(duration)), "Paused.", live=True)


@app.command(cls=Command, epilog=examples("turnout resume"))
def resume(ctx: typer.Context) -> None:
    """End a pause early."""
    invocation = Invocation(ctx)
    invocation.report(invocation.client.resume(), "Running.", live=True)


@app.command(cls=Command, epilog=examples("sudo turnout down"))
def down(ctx: typer.Context) -> None:
    """Stop the daemon and undo every change to the network, the kill switch included.

    It works after a crash, needs no valid configuration, and is harmless to repeat.
    """
    from turnout.service.down import take_down
    from turnout.storage.paths import state_dir
    from turnout.system_proxy.session import desktop_state
    from turnout.system_proxy.setting import ProxySetting

    outcome = take_down(state_dir())
    try:
        proxy = ProxySetting.of(desktop_state(state_dir())).put_back()
    except (Failure, OSError) as error:
        raise Failure(
            f"Turnout is down, but the desktop's proxy setting is not put back: {error}"
        ) from None
    if Invocation(ctx).json:
        output.say_json(outcome._asdict() | ({"system_proxy": proxy} if proxy else {}))
        return
    output.say("Stopped the daemon." if outcome.stopped else "No daemon was running.")
    if proxy:
        output.say(f"The system proxy had been left on. {proxy}")
    if not HAS_HOST:  # it never changed the firewall or the routes
        return
    if outcome.restored:
        output.say("Nothing of Turnout's is left in the firewall, the routes or the sysctls.")
    else:
        output.say("If it ever ran as root, run `sudo turnout down` to undo that too.")


def _switch(
    invocation: Invocation,
    switch: "SetGateway | SetKillSwitch",
    revert_after: str | None,
    *more: "Edit",
) -> None:
    from turnout.config.edits import SetGateway, SetKillSwitch
    from turnout.config.host_support import HAS_HOST, unsupported

    if not HAS_HOST and switch not in (SetGateway(False), SetKillSwitch("off")):
        feature = "the gateway" if isinstance(switch, SetGateway) else "the kill switch"
        raise BadInput(unsupported(feature))
    try:
        if revert_after is None:
            editing.apply(invocation, switch, *more)
        else:
            _try(invocation, switch, revert_after)
    except NeedsRoot:
        # Repeating this command with sudo would not help: it is the daemon that is not root.
        raise Failure(
            "this needs root, and the daemon runs without. Stop it, repeat this command, "
            "then start it with `sudo turnout run`"
        ) from None


def _try(invocation: Invocation, switch: "SetGateway | SetKillSwitch", revert_after: str) -> None:
    seconds = override_seconds(revert_after)
    if invocation.own_daemon() is None:
        raise Failure("--revert-after needs the running daemon, which is what undoes the switch")
    applied = invocation.client.try_switch(switch, seconds)
    invocation.report(applied, f"In effect now; {applied.config} is unchanged so far.", live=True)


def override_seconds(duration: str) -> float:
    from turnout.control.messages import MAX_OVERRIDE_SECONDS

    try:
        seconds = parse_duration(duration)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if seconds > MAX_OVERRIDE_SECONDS:
        raise BadInput(f"{duration} is too long: a day is the most")
    return seconds
