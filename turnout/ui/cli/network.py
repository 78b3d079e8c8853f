"""`network`: the network that this machine is on, and the names that rules know networks by."""

from typing import Annotated

import msgspec
import typer

from turnout.config import edits
from turnout.control import routes
from turnout.control.messages import Networks
from turnout.core.errors import Failure
from turnout.core.text import printable
from turnout.ui.cli import editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

group = new_app(
    epilog=examples(
        "turnout network show",
        "turnout network name home",
        "turnout st add network:home --via direct",
    )
)
app = new_app()
app.add_typer(group, name="network", help="Show and name networks, for `network:` rules.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The network's name, such as home.")]
_HERE = {True: "yes", False: "no", None: "unknown"}


@group.command(cls=Command, epilog=examples("turnout network show --json"))
def show(ctx: typer.Context) -> None:
    """Show the present network, and the named ones."""
    invocation = Invocation(ctx)
    report = _networks(invocation)
    if invocation.json:
        output.say_json(msgspec.to_builtins(report))
        return
    if report.uplinks:
        rows = (
            [each.link, each.gateway or "-", each.gateway_mac or "-", printable(each.ssid or "-")]
            for each in report.uplinks
        )
        output.table([["UPLINK", "ROUTER", "MAC", "WI-FI"], *rows])
        output.say("")
    if report.problem:
        output.warn(f"the network is not identified, since {report.problem}")
    if report.networks:
        rows = (
            [n.name, _HERE[n.here], ", ".join(n.gateway_mac) or "-", printable(n.ssid or "-")]
            for n in report.networks
        )
        output.table([["NAME", "HERE", "MAC", "WI-FI"], *rows])
    else:
        output.say("No network has a name yet; name this one with `turnout network name home`.")


@group.command("name", cls=Command, epilog=examples("turnout network name home"))
def give_name(
    ctx: typer.Context,
    name: Name,
    force: Annotated[bool, typer.Option("--force", help="Replace what has that name.")] = False,
) -> None:
    """Name the present network. It is known by its router's MAC."""
    invocation = Invocation(ctx)
    report = _networks(invocation)
    if report.naming_problem:
        raise Failure(report.naming_problem)
    editing.apply(invocation, edits.SetNetwork(name, report.gateway_mac, replace=force))


@group.command(cls=Command, epilog=examples("turnout network remove home"))
def remove(ctx: typer.Context, name: Name) -> None:
    """Forget a network that no rule uses."""
    editing.apply(Invocation(ctx), edits.RemoveNetwork(name))


def _networks(invocation: Invocation) -> Networks:
    if invocation.own_daemon_if_reachable():
        return invocation.client.call(routes.NETWORKS)
    from turnout.control.networks import networks_of
    from turnout.router.attachment import identify

    return networks_of(invocation.load(), identify())
