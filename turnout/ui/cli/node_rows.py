"""Finds, orders and describes nodes and groups, for the commands and the terminal interface."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from turnout.control.messages import NodeStatus, NodeTestRequest, Outline, Status
from turnout.core.terms import BLOCK, DIRECT
from turnout.core.text import folded

Order = Literal["config", "name", "latency"]
ORDERS: tuple[Order, ...] = ("config", "name", "latency")
NO_VPN: dict[str, str] = {DIRECT: "goes direct, with no VPN", BLOCK: "blocks its traffic"}
TEST_BATCH = 32  # as many as the daemon tests at once


def known_nodes(outline: Outline, daemon: Status | None) -> dict[str, NodeStatus]:
    """As the daemon sees each, or else as far as the configuration tells."""
    running = {node.name: node for node in daemon.nodes} if daemon else {}
    return {name: running.get(name) or _as_configured(outline, name) for name in outline.nodes}


def _as_configured(outline: Outline, name: str) -> NodeStatus:
    node = NodeStatus(
        name=name,
        description=outline.nodes[name],
        selected=name == outline.selected,
        up=True,
        tried=False,
        title=outline.titles.get(name),
    )
    if group := outline.group_outlines.get(name):
        node.kind = "subscription" if name in outline.subscriptions else "group"
        node.pick, node.members, node.member = group.pick, group.members, group.chosen
        end = name
        while (inner := outline.group_outlines.get(end)) and inner.chosen:
            end = inner.chosen
        node.health = "direct" if end == DIRECT else "block" if end == BLOCK else "untried"
    return node


def end_of(name: str, nodes: Mapping[str, NodeStatus]) -> str:
    """Where the members in use lead: a node, `direct`, `block`, or a group that uses none."""
    for _ in nodes:
        if name not in nodes or not (member := nodes[name].member):
            break
        name = member
    return name


def label(name: str, nodes: Mapping[str, NodeStatus]) -> str:
    title = nodes[name].title if name in nodes else None
    return f"{name} ({title})" if title and title != name else name


def arranged(
    names: Iterable[str], nodes: Mapping[str, NodeStatus], words: Sequence[str], order: Order
) -> list[str]:
    """The names whose row has all of `words`."""

    def has_words(name: str) -> bool:
        text = f"{label(name, nodes)} {nodes[name].description if name in nodes else ''}"
        return all(folded(word) in folded(text) for word in words)

    def title(name: str) -> str:
        return ((name in nodes and nodes[name].title) or name).casefold()

    def slowness(name: str) -> tuple[bool, float]:
        if (node := nodes.get(name)) is None:
            return False, math.inf
        return not node.up, math.inf if node.latency_ms is None else node.latency_ms

    found = list(filter(has_words, names))
    if order == "name":
        found.sort(key=title)
    elif order == "latency":
        found.sort(key=slowness)
    return found


def batches_to_test(
    outline: Outline, names: Iterable[str], group: str | None = None
) -> list[NodeTestRequest]:
    """Requests for the nodes behind `names`, each small enough to be answered in seconds."""
    behind = (node for name in names for node in outline.groups.get(name, [name]))
    nodes = [node for node in dict.fromkeys(behind) if node in outline.nodes]
    return [
        NodeTestRequest(nodes[at : at + TEST_BATCH], group=group)
        for at in range(0, len(nodes), TEST_BATCH)
    ]
