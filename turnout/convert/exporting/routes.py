"""Works out what each group and chain becomes in an engine, or why it cannot be exported."""

from collections.abc import Iterator
from functools import cache

from turnout.config.groups import why_empty
from turnout.config.model import Config
from turnout.convert.exporting.capabilities import TITLES
from turnout.convert.exporting.model import Engine, ExportGroup
from turnout.core.addresses import as_address
from turnout.core.verdict import BLOCK, DIRECT
from turnout.engines import sing_box, xray
from turnout.engines.common import Platform
from turnout.nodes.interface import Interface
from turnout.nodes.model import Node, Withdrawn, uses_udp
from turnout.nodes.wireguard import WireGuard

Fault = tuple[str, str]  # the reason and the advice


class Routes:
    def __init__(self, config: Config, engine: Engine, platform: Platform) -> None:
        self._config, self._engine, self._platform = config, engine, platform
        # Groups share members, so without these the walks could take exponential time.
        self.end = cache(self._end)
        self.faults = cache(self._faults)
        self.aliases = {name: end for name in config.groups if (end := self.end(name)) != name}
        ends = {name: self.end(via) for name, via in config.vias.items()}
        self.vias = {name: via for name, via in ends.items() if via != DIRECT}
        self.groups = {
            name: ExportGroup(self._members(name), g.pick, g.every, g.url, g.tolerance)
            for name, g in config.groups.items()
            if name not in self.aliases
        }

    def notes(self, used: list[str]) -> Iterator[str]:
        """How the `used` routes, and what they pass through, differ from Turnout's."""
        engine, seen, pending = TITLES[self._engine], set(), used[::-1]
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            if (group := self._config.groups.get(name)) is None:
                pending += filter(None, [self._config.vias.get(name)])
            elif group.chosen and name in self.aliases:
                yield f"{name} is exported as its current choice, {group.chosen}"
                pending.append(group.chosen)
            elif name in self.aliases:
                yield f"{name} has no node to use, so the export blocks its traffic"
            else:
                kept = self.groups[name].members
                left = [each for each in group.members if self.end(each) not in kept]
                if group.pick == "manual" and left:
                    yield f"{name} is exported without {', '.join(left)}, which {engine} cannot use"
                pending += (each for each in group.members if each not in left)

    def _end(self, name: str) -> str:
        """What stands for a route in the export: itself, a choice of its, `direct` or `block`."""
        if (group := self._config.groups.get(name)) is None:
            return name
        if why_empty(group):
            return name if self._unfetched(name) else BLOCK
        if group.chosen is None:
            return BLOCK if all(self.end(each) == BLOCK for each in group.members) else name
        # Names are asked by the route at export, so a switch away from direct would leak them.
        end = self.end(group.chosen)
        return name if self._engine == "sing-box" and end not in (DIRECT, BLOCK) else end

    def _unfetched(self, name: str) -> list[str]:
        subscriptions = self._config.subscriptions
        listed = (name, *self._config.groups[name].listed)
        return [
            each for each in listed if each in subscriptions and not subscriptions[each].members
        ]

    def _members(self, name: str) -> tuple[str, ...]:
        group = self._config.groups[name]
        ends = [end for end in map(self.end, group.members) if end != BLOCK]
        if group.chosen:
            ends = [self.end(group.chosen), *(each for each in ends if not self.faults(each))]
        elif group.pick == "manual":
            return ()
        return tuple(dict.fromkeys(ends))

    def _faults(self, route: str) -> tuple[Fault, ...]:
        if route in self._config.groups:
            members = self._members(route)
            found = list(self._group_faults(route, members))
            found += (fault for member in members for fault in self.faults(member))
        elif route in self._config.nodes:
            found = list(self._node_faults(route))
            found += self.faults(self.vias[route]) if route in self.vias else ()
        elif route not in (DIRECT, BLOCK):
            found = [(f"there is no node named {route} now", "update its subscription first")]
        else:
            found = []
        return tuple(dict.fromkeys(found))

    def _group_faults(self, name: str, members: tuple[str, ...]) -> Iterator[Fault]:
        pick, engine = self._config.groups[name].pick, TITLES[self._engine]
        advice = "use `pick: fastest`, or name one node"
        if not members:
            yield f"{name} has no nodes", "update its subscription first"
        elif DIRECT in members and pick != "manual":
            reason = (
                f"{name} holds a group that is set to direct, which {engine} would pick unasked"
            )
            yield reason, "choose a node in that group"
        elif len(members) == 1 or self._engine == "wireguard":
            return
        elif pick == "balance":
            yield f"{name}: {engine} has no group that keeps each site on one node", advice
        elif pick == "failover" and self._engine == "sing-box":
            yield f"{name}: sing-box has no group that prefers its nodes in order", advice

    def _node_faults(self, name: str) -> Iterator[Fault]:
        node, via = self._config.nodes[name], self.vias.get(name)
        other = f"use another node, or export to {'sing-box' if self._engine == 'xray' else 'Xray'}"
        if isinstance(node, Withdrawn):
            yield f"{name}: {node.reason}", "mend its link"
        elif self._engine == "wireguard":
            if via:
                reason = f"{name} is reached through {via}, and a WireGuard file holds one node"
                yield reason, "use a node that has no `via`"
        elif via == BLOCK:
            reason = (
                f"{name} is reached through {self._config.vias[name]}, which has no node to use"
            )
            yield reason, "choose a node in that group"
        elif isinstance(node, Interface):
            if self._platform != "linux":
                yield f"{name} is a link of a Linux machine", "use a node that has a server"
            elif self._engine == "xray":
                yield f"{name}: Xray would go direct while {node.link} is gone", other
        elif lack := (xray if self._engine == "xray" else sing_box).objection(node):
            yield f"{name}: {lack}", other
        elif via and self._engine == "xray" and _is_named_udp_server(node):
            reason = f"{name}: Xray may resolve a UDP server's name directly, not through {via}"
            yield reason, "give the server's address, or export to sing-box"


def _is_named_udp_server(node: Node) -> bool:
    return not isinstance(node, WireGuard) and uses_udp(node) and not as_address(node.host)
