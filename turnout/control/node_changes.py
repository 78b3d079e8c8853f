"""Leaves unchanged nodes out of a pulse, and puts them back."""

from msgspec.structs import replace

from turnout.control.messages import Pulse


def without_unchanged(pulse: Pulse, before: Pulse) -> Pulse:
    """The whole pulse, if a node has come or gone or a group's members have changed."""
    new, old = pulse.status.nodes, before.status.nodes
    if [(n.name, n.members) for n in new] != [(n.name, n.members) for n in old]:
        return pulse
    changed = [replace(now, members=[]) for now, was in zip(new, old, strict=True) if now != was]
    return replace(pulse, status=replace(pulse.status, nodes=changed), only_changes=True)


def made_whole(pulse: Pulse, before: Pulse | None) -> Pulse:
    if before is None or not pulse.only_changes:
        return pulse
    changed = {node.name: node for node in pulse.status.nodes}
    nodes = [
        replace(changed[node.name], members=node.members) if node.name in changed else node
        for node in before.status.nodes
    ]
    return replace(pulse, status=replace(pulse.status, nodes=nodes), only_changes=False)
