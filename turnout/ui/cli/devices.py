"""`devices`: the LAN's devices, and what happens to their traffic."""

from typing import Annotated

import typer

from turnout.control import routes
from turnout.control.messages import DeviceInfo
from turnout.core.durations import parse_duration
from turnout.core.errors import BadInput
from turnout.ui.cli import editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

group = new_app(
    invoke_without_command=True,
    epilog=examples(
        "turnout devices",
        "turnout devices name 192.168.50.20 tablet",
        "turnout devices schedule tablet 22:00-07:00",
    ),
)
app = new_app()
app.add_typer(group, name="devices", help="List, name, route, block and schedule LAN devices.")

Device = Annotated[str, typer.Argument(metavar="DEVICE", help="Its name, MAC or address.")]


@group.callback()
def show(ctx: typer.Context) -> None:
    if ctx.invoked_subcommand is not None:
        return
    invocation = Invocation(ctx)
    listing = invocation.client.call(routes.DEVICES)
    if invocation.json:
        output.say_json(listing.devices)
        return
    if listing.devices:
        heading = ["NAME", "ROUTE", "TRAFFIC", "MAC", "VENDOR", "ADDRESSES"]
        output.table([heading, *map(_row, listing.devices)])
    else:
        output.say("No device has been seen yet.")
    for note in listing.notes:
        output.hint(note)


@group.command(cls=Command, epilog=examples("turnout devices name 192.168.50.20 tablet"))
def name(
    ctx: typer.Context,
    device: Device,
    new_name: Annotated[str, typer.Argument(metavar="NAME", help="Rules call it from:NAME.")],
) -> None:
    """Name or rename a device. One given by its address is kept by its MAC, if that is known."""
    from turnout.config.edits import SetDevice

    invocation = Invocation(ctx)
    id, named = _id_of(invocation, device), invocation.outline().devices
    edit = SetDevice(new_name, named[id], id) if id in named else SetDevice(new_name, [id])
    editing.apply(invocation, edit)


@group.command(cls=Command, epilog=examples("turnout devices forget tablet"))
def forget(ctx: typer.Context, device: Device) -> None:
    """Take a device's name away. Its rules stay, and use its MAC or address."""
    from turnout.config.edits import RemoveDevice

    invocation = Invocation(ctx)
    editing.apply(invocation, RemoveDevice(_id_of(invocation, device)))


@group.command(
    cls=Command, epilog=examples("turnout devices route tv direct", "turnout devices route tv")
)
def route(
    ctx: typer.Context,
    device: Device,
    via: Annotated[
        str | None,
        typer.Argument(
            metavar="[ROUTE]", help="direct, tunnel, a node or a group. Default: follow the rules."
        ),
    ] = None,
) -> None:
    """Send all of a device's internet traffic one way."""
    from turnout.config.edits import RouteDevice

    invocation = Invocation(ctx)
    editing.apply(invocation, RouteDevice(_id_of(invocation, device), via))


@group.command(cls=Command, epilog=examples("turnout devices block tablet --for 2h"))
def block(
    ctx: typer.Context,
    device: Device,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Default: until unblocked.")
    ] = None,
) -> None:
    """Cut a device off, and end its open connections."""
    from turnout.config.edits import MAX_RULE_SECONDS, BlockDevice

    try:
        seconds = None if duration is None else parse_duration(duration)
    except ValueError as error:
        raise BadInput(f"--for: {error}") from None
    if seconds is not None and not 0 < seconds <= MAX_RULE_SECONDS:
        raise BadInput("--for takes from a second to a year")
    invocation = Invocation(ctx)
    editing.apply(invocation, BlockDevice(_id_of(invocation, device), seconds=seconds))


@group.command(cls=Command, epilog=examples("turnout devices unblock tablet"))
def unblock(ctx: typer.Context, device: Device) -> None:
    """Lift a device's block. Its route and schedule apply again."""
    from turnout.config.edits import BlockDevice

    invocation = Invocation(ctx)
    editing.apply(invocation, BlockDevice(_id_of(invocation, device), blocked=False))


@group.command(
    cls=Command,
    epilog=examples(
        "turnout devices schedule tablet 22:00-07:00 --days mon-fri",
        "turnout devices schedule tablet off",
    ),
)
def schedule(
    ctx: typer.Context,
    device: Device,
    hours: Annotated[str, typer.Argument(metavar="HOURS|off", help="Such as 22:00-07:00.")],
    days: Annotated[
        str | None, typer.Option(metavar="DAYS", help="Such as mon-fri,sun. Default: every day.")
    ] = None,
) -> None:
    """Block a device during certain hours, in place of any schedule that it had."""
    from turnout.config.edits import ScheduleDevice

    invocation = Invocation(ctx)
    id = _id_of(invocation, device)
    editing.apply(
        invocation, ScheduleDevice(id) if hours == "off" else ScheduleDevice(id, hours, days)
    )


def _id_of(invocation: Invocation, typed: str) -> str:
    """The user's own names come first, since a device can announce any name."""
    if typed in invocation.outline().devices or not invocation.own_daemon_if_reachable():
        return typed
    devices = invocation.client.call(routes.DEVICES).devices
    spelled = typed.lower().replace("-", ":")
    found = [each for each in devices if spelled in (each.mac, *each.addresses)]
    found = found or [each for each in devices if each.name.casefold() == typed.casefold()]
    if len(found) > 1:
        raise BadInput(f"{len(found)} devices are called {typed}: give a MAC or an address")
    # Other hosts may share a name that stands for a network.
    if found and any("/" in each for each in found[0].ids):
        return typed
    return found[0].id if found else typed


def _row(device: DeviceInfo) -> list[str]:
    route = device.route
    if device.schedule:
        when = filter(None, (device.schedule.hours, device.schedule.days))
        route += f" (blocks {' '.join(when)})"
    return [
        device.name + ("" if device.is_present else " (away)"),
        route,
        output.size(device.bytes),
        device.mac or "-",
        "random MAC" if device.is_random_mac else device.vendor or "-",
        " ".join(device.addresses) or "-",
    ]
