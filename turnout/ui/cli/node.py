"""`node`: the servers that a tunnel can lead to, and their groups and subscriptions."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.control.messages import NodeTestRequest
from turnout.core.errors import BadInput, Failure
from turnout.core.terms import Mode
from turnout.ui.cli import completion, editing, node_rows, output, subscriptions
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation, at_terminal
from turnout.ui.cli.node_sources import read_node

if TYPE_CHECKING:
    from turnout.config.edits import Edit

group = new_app(epilog=examples("turnout node add home 'vless://...'", "turnout node use home"))
app = new_app()
app.add_typer(group, name="node", help="Add, list, select, test, group and remove tunnel servers.")

ExistingNode = Annotated[
    str,
    typer.Argument(metavar="NAME", help="The node's name.", autocompletion=completion.node_names),
]


@group.command(
    cls=Command,
    epilog=examples(
        "turnout node add home 'vless://...'",
        "turnout node add home link.txt",
        "turnout node add office wg0.conf",
        "turnout node add home -",
        "turnout node add landing link.txt --via home",
        "turnout node add acme 'https://provider.example/sub?token=...'",
    ),
)
def add(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What rules will call it.")],
    source: Annotated[
        str,
        typer.Argument(
            metavar="LINK|FILE|-",
            help="A share link, a URL, a file of links, a wg-quick file, or - for stdin.",
        ),
    ],
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How often a subscription is updated.")
    ] = None,
    via: Annotated[
        str | None,
        typer.Option(
            metavar="ROUTE",
            help="The node or group to reach it, or its URL, through.",
        ),
    ] = None,
    match: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Keep only nodes whose remark matches.")
    ] = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Leave out nodes whose remark matches.")
    ] = None,
    user_agent: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The User-Agent that the provider sees.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="A header for the provider.")
    ] = None,
    device_id: Annotated[
        str | None, typer.Option(metavar="ID|true", help="Send this device id, or a made-up one.")
    ] = None,
) -> None:
    """Add a node from a share link or a WireGuard file, or a subscription from a URL or a file.

    Takes vless://, vmess://, trojan://, ss://, hysteria2://, tuic://, wireguard://, socks5:// and
    http:// links. A link holds a password: a file or stdin keeps it out of the process list and
    the shell's history. A wg-quick file or a file of links is copied beside the configuration.
    """
    from turnout.config.edits import AddNode, AddSubscription, SetMode

    if "://" in name:
        raise BadInput("the name comes before the link: turnout node add NAME LINK")
    invocation = Invocation(ctx)
    added = read_node(name, source)
    if isinstance(added, AddSubscription):
        headers = dict(map(_split_header, header or ()))
        added = AddSubscription(
            name,
            added.url,
            every,
            via,
            user_agent=user_agent,
            headers=headers,
            match=match,
            exclude=exclude,
            device_id=device_id,
            contents=added.contents,
        )
    elif every or match or exclude or user_agent or header or device_id:
        raise BadInput(
            "--every, --match, --exclude, --user-agent, --header and --device-id are for a"
            " subscription, and this is a single node"
        )
    else:
        added = AddNode(name, added.link, added.wg_quick, via)
    edits: list[Edit] = [added]
    if at_terminal() and not invocation.json and _is_first_node(invocation):
        edits.append(SetMode(_ask_mode(name)))
    editing.apply(invocation, *edits)
    if isinstance(added, AddSubscription):
        subscriptions.fetch_added(invocation, name)


def _split_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise BadInput("--header takes 'NAME: VALUE'")
    return name.strip(), value.strip()


@group.command(
    "list",
    cls=Command,
    epilog=examples(
        "turnout node list --groups",
        "turnout node list japan --sort latency",
        "turnout node list --search tokyo --json",
    ),
)
def list_nodes(
    ctx: typer.Context,
    within: Annotated[
        str | None,
        typer.Argument(
            metavar="[GROUP]",
            help="List this group's members.",
            autocompletion=completion.node_names,
        ),
    ] = None,
    groups: Annotated[
        bool, typer.Option("--groups", help="Only groups and subscriptions.")
    ] = False,
    search: Annotated[
        str, typer.Option(metavar="WORDS", help="Only rows with all these words.")
    ] = "",
    sort: Annotated[
        str,
        typer.Option(
            metavar="BY", help="config (the default), name or latency.", show_default=False
        ),
    ] = "config",
) -> None:
    """List nodes and groups, without secrets; * marks the selected one, or the member in use."""
    if sort not in node_rows.ORDERS:
        raise BadInput("--sort takes config, name or latency")
    invocation = Invocation(ctx)
    outline = invocation.outline_to_show()
    daemon = invocation.own_daemon_if_reachable()
    running = {node.name: node for node in daemon.nodes} if daemon else {}
    unusable = {} if daemon else _unusable_nodes(invocation)
    accounts = {each.name: each for each in subscriptions.statuses(invocation, daemon)}
    nodes = node_rows.known_nodes(outline, daemon)
    if within is not None and within not in outline.groups:
        from turnout.config.loader import no_such

        raise BadInput(no_such("group", within, outline.groups))
    names = nodes[within].members if within else list(nodes)
    names = [name for name in names if not groups or name in outline.groups]
    marked = nodes[within].member if within else outline.selected
    reports, rows = [], []
    for name in node_rows.arranged(names, nodes, search.split(), sort):
        live, node = running.get(name), nodes.get(name)
        description = node.description if node else node_rows.NO_VPN.get(name, "")
        reports.append(
            {
                "name": name,
                "description": description,
                "selected": name == outline.selected,
                "title": outline.titles.get(name),
                "up": live.up if live and live.tried else False if name in unusable else None,
                "problem": live.problem if live else unusable.get(name),
                "latency_ms": live.latency_ms if live else None,
                "members": outline.groups.get(name),
                "member": node.member if node else None,
                "subscription": accounts.get(name),
            }
        )
        state = output.node_state(node, nodes) if node and (live or node.member) else ""
        if name in unusable:
            state = f"down ({unusable[name]})"
        title = outline.titles.get(name, "")
        rows.append(["*" if name == marked else "", name, description, state, title])
    if invocation.json:
        output.say_json(reports)
    elif reports:
        # Titles come last, since a terminal draws their flags and ideographs at its own widths.
        heads = enumerate(["", "NAME", "SERVER", "STATE", "TITLE"])
        output.table([[head if any(row[at] for row in rows) else "" for at, head in heads], *rows])
        for account in accounts.values():
            if within in (None, account.name):
                subscriptions.show(account)
                output.warn(*account.warnings)
    elif nodes:
        output.say("Nothing matches." if search or groups else f"Group {within} has no members.")
    else:
        output.say("No nodes yet; add one with `turnout node add NAME LINK`.")


@group.command(
    cls=Command, epilog=examples("turnout node use spare", "turnout node use japan --in video")
)
def use(
    ctx: typer.Context,
    name: ExistingNode,
    within: Annotated[
        str | None,
        typer.Option(
            "--in",
            metavar="GROUP",
            help="Choose it in this manual group instead.",
            autocompletion=completion.node_names,
        ),
    ] = None,
) -> None:
    """Select the node or group that `tunnel` means, or a manual group's member."""
    from turnout.config.edits import ChooseMember, UseNode

    editing.apply(Invocation(ctx), UseNode(name) if within is None else ChooseMember(within, name))


@group.command(cls=Command, epilog=examples("turnout node remove spare"))
def remove(ctx: typer.Context, name: ExistingNode) -> None:
    """Remove a node, group or subscription that nothing uses."""
    from turnout.config.edits import RemoveNode

    editing.apply(Invocation(ctx), RemoveNode(name))


@group.command(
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


@group.command(
    "group",
    cls=Command,
    epilog=examples(
        "turnout node group auto home spare",
        "turnout node group japan acme --match 'jp|japan'",
        "turnout node group video japan home direct --pick manual",
        "turnout node group japan --exclude trial",
    ),
)
def add_group(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What rules will call it.")],
    nodes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MEMBER]...",
            help="Nodes, subscriptions or groups, in order of preference.",
            autocompletion=completion.node_names,
        ),
    ] = None,
    pick: Annotated[
        str | None,
        typer.Option(metavar="HOW", help="fastest (the default), failover, manual or balance."),
    ] = None,
    match: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Keep only nodes whose remark has this.")
    ] = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Leave out nodes whose remark has this.")
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Time between health checks.")
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="What health checks ask for.")
    ] = None,
    tolerance: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How much faster another member must be, as 50ms."),
    ] = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="A name to show.")] = None,
) -> None:
    """Add a group, which picks one of its members, or change one.

    A change keeps what you leave out, and an empty value clears an option. A manual group may
    also hold direct and block. `node remove` removes a group.
    """
    from turnout.config.edits import AddGroup, EditGroup
    from turnout.config.groups import parse_pick

    try:
        how = None if pick is None else parse_pick(pick)
    except ValueError as error:
        raise BadInput(f"--pick {error}") from None
    invocation, options = Invocation(ctx), (every, url, match, exclude, tolerance, title)
    outline = invocation.outline()
    if name in outline.groups and name not in outline.subscriptions:
        if not nodes and how is None and all(option is None for option in options):
            raise BadInput(f"give group {name} new members, or an option to change")
        editing.apply(invocation, EditGroup(name, nodes or None, how, *options))
    elif nodes:
        editing.apply(invocation, AddGroup(name, nodes, how or "fastest", *options))
    else:
        raise BadInput("a new group needs members: turnout node group NAME MEMBER...")


@group.command(cls=Command, epilog=examples("turnout node update"))
def update(
    ctx: typer.Context,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Default: every subscription.")
    ] = None,
) -> None:
    """Update subscriptions now. One that fails keeps its old nodes, and makes the status 1."""
    from turnout.config.loader import no_such

    invocation = Invocation(ctx)
    known = invocation.outline().subscriptions
    for name in names or ():
        if name not in known:
            raise BadInput(no_such("subscription", name, known))
    chosen = list(dict.fromkeys(names or known))
    outcomes = subscriptions.update(invocation, chosen)
    if invocation.json:
        output.say_json(list(outcomes.values()))
    elif not chosen:
        output.say("No subscriptions yet; add one with `turnout node add NAME URL`.")
    subscriptions.report(invocation, chosen, [n for n, each in outcomes.items() if each.error])
    if failed := [
        f"{n} was not updated: {each.error}" for n, each in outcomes.items() if each.error
    ]:
        raise Failure("\n".join(failed))


def _unusable_nodes(invocation: Invocation) -> dict[str, str]:
    from turnout.upstream.engine.installed import unusable_nodes

    return unusable_nodes(invocation.load().nodes)


def _is_first_node(invocation: Invocation) -> bool:
    try:
        return not invocation.outline().nodes
    except BadInput:  # the edit says what is wrong, unless it is that there is no file yet
        return not os.path.exists(invocation.config_path)


def _ask_mode(name: str) -> Mode:
    output.hint(f"What should use {name}?")
    output.hint("  1  everything, except what you list (exclusive mode)")
    output.hint("  2  only what you list (inclusive mode)")
    while True:
        answer = typer.prompt("Choose 1 or 2", err=True).strip().lower()
        if answer in ("1", "e", "everything", "exclusive"):
            return "exclusive"
        if answer in ("2", "o", "only", "inclusive"):
            return "inclusive"
