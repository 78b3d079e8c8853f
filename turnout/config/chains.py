"""Reads the `via` of nodes that are reached through another node or a group, and follows it."""

from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter

from turnout.config.model import Config
from turnout.config.reader import Entries, Reader, filled, suggestion
from turnout.config.tree import Value, show_key
from turnout.core.verdict import DIRECT

MAX_FRONTS = 8  # before one node


def node_keys(reader: Reader, name: str, value: Value) -> Entries:
    """A node's `link` and `via`, in either form."""
    if not isinstance(value.data, dict):
        return {"link": value}
    keys = reader.section(value, f"node {show_key(name)}", ("link", "via"))
    if "link" not in keys:
        reader.note(value.key_line, f"node {show_key(name)} needs a `link`")
    return keys


def read_vias(reader: Reader, nodes: dict[str, Entries], names: Collection[str]) -> dict[str, str]:
    vias = {}
    for name, keys in nodes.items():
        label = f"node {show_key(name)}: via"
        via = reader.scalar(keys.get("via"), label, filled, None)
        if via is None or via.lower() == DIRECT:
            continue
        if via not in names:
            cause = f"there is no node or group named {show_key(via)}{suggestion(via, names)}"
            reader.note(keys["via"].line, f"{label}: {cause}")
        elif "link" in keys and str(keys["link"].data).strip().lower().startswith("interface:"):
            reader.note(keys["via"].line, f"{label}: another program connects an interface")
        else:
            vias[name] = via
    return vias


def check_chains(reader: Reader, config: Config, nodes: Entries) -> None:
    """Notes a node that may be reached through itself, or through too many others."""
    if not config.vias:
        return
    graph = {name: _next_to(config, name) for name in with_fronts(config, config.vias)}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = error.args[1][:0:-1]
        start = next((at for at, name in enumerate(cycle) if name in config.vias), None)
        if start is not None:  # a cycle of groups alone is reported with them
            name, way = cycle[start], " -> ".join([*cycle[start:], *cycle[: start + 1]])
            reader.note(
                nodes[name].key_line, f"node {name} is reached through itself, a cycle: {way}"
            )
        return
    depths: dict[str, int] = {}
    for name in order:
        depths[name] = max((depths[each] for each in graph[name]), default=0) + (
            name in config.vias
        )
        if name in config.vias and depths[name] == MAX_FRONTS + 1:
            cause = f"node {name} is reached through more than {MAX_FRONTS} others"
            reader.note(nodes[name].key_line, cause)


def with_fronts(config: Config, routes: Iterable[str]) -> list[str]:
    """The routes, and every node and group that their traffic may pass through."""
    found: dict[str, None] = {}
    pending = list(routes)[::-1]
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = None
            pending += _next_to(config, name)
    return list(found)


def vias_in_force(config: Config) -> dict[str, str]:
    """Without those whose front is a manual group that is set to `direct`."""
    return {name: via for name, via in config.vias.items() if config.follow_choices(via) != DIRECT}


def usable_fronts(config: Config, name: str) -> set[str]:
    """The nodes that a chained node's traffic may pass through now."""
    found: set[str] = set()
    pending = [name]
    while pending:
        if via := config.vias.get(pending.pop()):
            new = set(config.groups[via].usable_nodes if via in config.groups else [via]) - found
            found |= new
            pending += new
    return found


def describe_node(config: Config, name: str) -> str:
    via = config.vias.get(name)
    return config.nodes[name].describe() + (f" via {via}" if via else "")


def ways(config: Config) -> dict[str, object]:
    """For each node, a value that changes when it or what lies before it does."""
    before = {via: _settings_from(config, via) for via in set(config.vias.values())}
    chained = {name: (config.nodes[name], via, before[via]) for name, via in config.vias.items()}
    return {**config.nodes, **chained}


def _settings_from(config: Config, front: str) -> dict[str, object]:
    """Leaves out the subscriptions' members that a group picks by itself, which come and go."""
    settings: dict[str, object] = {}
    pending = [front]
    while pending:
        if (name := pending.pop()) in settings:
            continue
        after: Iterable[str | None] = [config.vias.get(name)]
        if group := config.groups.get(name):
            own = [member for member in group.members if member not in config.remarks]
            after = [group.chosen] if group.pick == "manual" else own
        settings[name] = config.nodes.get(name), frozenset(after)
        pending += filter(None, after)
    return settings


def _next_to(config: Config, name: str) -> tuple[str, ...]:
    if name in config.vias:
        return (config.vias[name],)
    return config.groups[name].nodes if name in config.groups else ()
