"""All the ways out, kept in step with the configured nodes."""

import asyncio
from collections.abc import Mapping

from turnout.core.protocols import Dialer, Exit, Refusal, Refused
from turnout.core.text import printable
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.nodes.model import EngineNode, HttpProxy, Node, SocksProxy
from turnout.upstream.direct import DirectDialer
from turnout.upstream.health import Bootstrap, Health
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.proxies import HttpDialer, SocksDialer
from turnout.upstream.xray_child import Target, find_xray
from turnout.upstream.xray_dialer import XrayDialer
from turnout.upstream.xray_supervisor import XraySupervisor


class Upstreams:
    """`mark` goes on every socket, Xray's too. `bootstrap` alone resolves the nodes' own names."""

    def __init__(self, mark: int | None, bootstrap: Bootstrap) -> None:
        self._mark, self._bootstrap = mark, bootstrap
        self._direct = DirectDialer(mark)
        self._dialers: dict[str, NodeDialer[Node]] = {}
        self._xray = XraySupervisor(mark, self._xray_targets)

    async def apply(self, nodes: Mapping[str, Node]) -> set[str]:
        """Switches to `nodes`, and returns the names whose node changed or went.

        Raises `Failure`, having changed nothing, when Xray is needed and not installed.
        """
        if any(isinstance(node, EngineNode) for node in nodes.values()):
            find_xray()
        outdated = {name for name, old in self._dialers.items() if nodes.get(name) != old.node}
        stopped = [task for name in outdated for task in self._dialers.pop(name).health.stop()]
        added = [self._make(name, nodes[name]) for name in nodes if name not in self._dialers]
        self._dialers |= {dialer.name: dialer for dialer in added}
        # All the addresses first, so that one child serves them; it starts while they are probed.
        for dialer in added:
            await dialer.health.located.wait()
        self._xray.refresh()
        for dialer in added:
            await dialer.health.judged.wait()
        await self._xray.settled()
        await asyncio.gather(*stopped, return_exceptions=True)
        return outdated

    def dialer(self, route: str) -> Dialer:
        if route == DIRECT:
            return self._direct
        if route not in self._dialers:
            raise Refused(Refusal.NODE_DOWN, _missing(route))
        return self._dialers[route]

    def problem(self, name: str) -> str | None:
        """Why the route carries nothing right now, if so."""
        if name in self._dialers:
            return self._dialers[name].problem()
        return None if name == DIRECT else _missing(name)

    def exits(self) -> dict[str, Exit]:
        """The nodes whose traffic the kernel can carry, by name."""
        return {}

    def network_changed(self) -> None:
        for dialer in self._dialers.values():
            dialer.health.network_changed()

    async def close(self) -> None:
        stopped = [task for dialer in self._dialers.values() for task in dialer.health.stop()]
        self._dialers = {}
        await self._xray.close()
        await asyncio.gather(*stopped, return_exceptions=True)

    def _make(self, name: str, node: Node) -> NodeDialer[Node]:
        health = Health(name, node, self._mark, self._bootstrap, self._node_moved)
        if isinstance(node, SocksProxy):
            return SocksDialer(name, node, health, self._mark)
        if isinstance(node, HttpProxy):
            return HttpDialer(name, node, health, self._mark)
        return XrayDialer(name, node, health, self._mark, self._xray)

    def _node_moved(self) -> None:
        # While new nodes are being located, `apply` is about to refresh for all of them at once.
        if all(dialer.health.located.is_set() for dialer in self._dialers.values()):
            self._xray.refresh()

    def _xray_targets(self) -> set[Target]:
        dialers = self._dialers.values()
        return {d.target for d in dialers if isinstance(d, XrayDialer) and d.target}


def _missing(route: str) -> str:
    if route == TUNNEL:
        return "no node is selected"
    return f"there is no node named {printable(route)}"
