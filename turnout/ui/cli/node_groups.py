"""The `node` commands for tests, groups and subscriptions."""

from collections.abc import Sequence
from typing import Annotated

import typer

from turnout.control.messages import NodeTestRequest
from turnout.core.errors import BadInput, Failure
from turnout.ui.cli import completion, editing, fetching, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

commands = new_app()


@commands.command(
    cls=Command,
    epilog=examples("turnout node test", "turnout node test home --url https://example.com/"),
)
def test(
    ctx: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            help="Nodes, groups or subscriptions. Default: every node.",
            autocompletion=completion.node_names,
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Time a request for this URL.")
    ] = None,
) -> None:
    """Measure latency through each node. The status is 1 if none works.

    Without --url or a configured URL, it times a query to the node's DNS server.
    """
    invocation, request = Invocation(ctx), NodeTestRequest(names or [], url)
    if invocation.own_daemon_if_reachable():
        results = invocation.client.test_nodes(request)
    else:
        import asyncio

        from turnout.router.probes import probe_without_daemon

        results = asyncio.run(probe_without_daemon(invocation.load(), request))
    if invocation.json:
        output.say_json(results)
    else:
        output.table(
            [
                each.name,
                output.latency(each.latency_ms or 0) if each.ok else f"failed: {each.problem}",
            ]
            for each in results
        )
    if not any(each.ok for each in results):
        raise Failure("no node works" if results else "there is no node to test")


@commands.command(
    "group",
    cls=Command,
    epilog=examples(
        "turnout node group auto home spare", "turnout node group safe home spare --pick failover"
    ),
)
def add_group(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What rules will call it.")],
    nodes: Annotated[
        list[str],
        typer.Argument(
            metavar="NODE...",
            help="Nodes or subscriptions, in order of preference.",
            autocompletion=completion.node_names,
        ),
    ],
    pick: Annotated[str, typer.Option(metavar="HOW", help="fastest or failover.")] = "fastest",
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Time between health checks.")
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="What health checks ask for.")
    ] = None,
) -> None:
    """Add a group, which picks one of its nodes. `node remove` removes it."""
    from turnout.config.edits import AddGroup
    from turnout.config.groups import parse_pick

    try:
        edit = AddGroup(name, nodes, parse_pick(pick), every, url)
    except ValueError as error:
        raise BadInput(f"--pick {error}") from None
    editing.apply(Invocation(ctx), edit)


@commands.command(cls=Command, epilog=examples("turnout node update"))
def update(
    ctx: typer.Context,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Default: every subscription.")
    ] = None,
) -> None:
    """Download subscriptions now. One that fails keeps its old nodes, and makes the status 1."""
    from turnout.config.loader import no_such

    invocation = Invocation(ctx)
    known = invocation.outline().subscriptions
    for name in names or ():
        if name not in known:
            raise BadInput(no_such("subscription", name, known))
    chosen = list(dict.fromkeys(names or known))
    transfers = fetching.fetch(invocation, [f"subscription:{n}" for n in chosen]) if chosen else []
    outcomes = dict(zip(chosen, transfers, strict=True))
    if invocation.json:
        output.say_json(transfers)
    elif not chosen:
        output.say("No subscriptions yet; add one with `turnout node add NAME URL`.")
    _report(invocation, [name for name, transfer in outcomes.items() if not transfer.error])
    if failed := [
        f"{n} was not updated: {each.error}" for n, each in outcomes.items() if each.error
    ]:
        raise Failure("\n".join(failed))


def fetch_added(invocation: Invocation, name: str) -> None:
    for transfer in fetching.fetch(invocation, [f"subscription:{name}"], only_missing=True):
        if transfer.error:
            raise Failure(f"subscription {name} was added, but cannot be fetched: {transfer.error}")
    _report(invocation, [name])


def _report(invocation: Invocation, names: Sequence[str]) -> None:
    from turnout.config.group_reports import member_warnings

    daemon, members = invocation.own_daemon(), invocation.outline().groups
    for name in () if invocation.json else names:
        output.say(f"Subscription {name} has {output.count(len(members.get(name, [])), 'node')}.")
    warnings = daemon.warnings if daemon else member_warnings(invocation.load())
    output.warn(*(w for w in warnings if any(f" subscription {name}: " in w for name in names)))
