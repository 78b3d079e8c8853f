"""All the ways out, kept in step with the configured nodes."""

import asyncio
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from turnout.core.protocols import Dialer, Exit, Refusal, Refused
from turnout.core.text import printable
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.nodes.model import EngineNode, HttpProxy, Node, SocksProxy
from turnout.nodes.wireguard import WireGuard
from turnout.upstream.direct import DirectDialer
from turnout.upstream.health import Bootstrap, TcpHealth
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.proxies import HttpDialer, SocksDialer
from turnout.upstream.wireguard_dialer import LinkDialer, XrayWireGuardDialer
from turnout.upstream.wireguard_health import AddressHealth, HandshakeHealth
from turnout.upstream.xray_child import Target, find_xray
from turnout.upstream.xray_dialer import XrayDialer
from turnout.upstream.xray_supervisor import XraySupervisor

if TYPE_CHECKING:
    from turnout.upstream.wireguard_link_linux import Link, Links


class Upstreams:
    """`mark` goes on every socket, Xray's too. `bootstrap` alone resolves the nodes' own names."""

    def __init__(self, mark: int | None, bootstrap: Bootstrap) -> None:
        self._mark, self._bootstrap = mark, bootstrap
        self._direct = DirectDialer(mark)
        self._dialers: dict[str, NodeDialer[Node]] = {}
        self._xray = XraySupervisor(mark, self._xray_targets)
        self._links: Links | None = None
        if mark is not None and sys.platform == "linux":
            from turnout.upstream import wireguard_link_linux

            self._links = wireguard_link_linux.Links(mark)

    async def apply(self, nodes: Mapping[str, Node]) -> set[str]:
        """Switches to `nodes`, and returns the names whose node changed or went.

        Raises `Failure`, having changed nothing, when Xray is needed and not installed.
        """
        linked = await self._linkable(nodes)
        unlinked = (node for name, node in nodes.items() if name not in linked)
        if any(isinstance(node, EngineNode | WireGuard) for node in unlinked):
            find_xray()
        outdated = {name for name, old in self._dialers.items() if nodes.get(name) != old.node}
        # The old link goes first: two with one key would take the session from each other.
        stopped = await self._drop(outdated)
        added = []
        for name, node in nodes.items():
            if name not in self._dialers:
                self._dialers[name] = self._make(name, node, name in linked)
                added.append(self._dialers[name])
        # All the addresses first, so that one child serves them; it starts while they are probed.
        for dialer in added:
            await dialer.health.located.wait()
        self._xray.refresh()
        for dialer in added:
            await dialer.health.judged.wait()
        for link in self._open_links().values():
            await link.tried.wait()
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
        return {name: link.exit for name, link in self._open_links().items()}

    async def mend(self) -> list[str]:
        """Puts back what is missing of the WireGuard links, and names it."""
        return [part for link in self._open_links().values() for part in await link.mend()]

    def network_changed(self) -> None:
        for dialer in self._dialers.values():
            dialer.health.network_changed()

    async def close(self) -> None:
        stopped = await self._drop(set(self._dialers))
        await self._xray.close()
        await asyncio.gather(*stopped, return_exceptions=True)

    async def _linkable(self, nodes: Mapping[str, Node]) -> set[str]:
        """The WireGuard nodes that get a link. The others run inside Xray."""
        names = {
            n for n, node in nodes.items() if isinstance(node, WireGuard) and not node.reserved
        }
        return names if self._links and await self._links.prepare(bool(names)) else set()

    def _open_links(self) -> dict[str, "Link"]:
        return {name: d.link for name, d in self._dialers.items() if isinstance(d, LinkDialer)}

    async def _drop(self, names: set[str]) -> list[asyncio.Task[None]]:
        links = [link for name, link in self._open_links().items() if name in names]
        stopped = [task for name in names for task in self._dialers[name].health.stop()]
        for link in links:
            await link.close()
        for name in names:
            del self._dialers[name]
        return stopped

    def _make(self, name: str, node: Node, linked: bool) -> NodeDialer[Node]:
        if isinstance(node, WireGuard):
            if linked and self._links:
                link = self._links.open(name, node)
                return LinkDialer(
                    name, node, HandshakeHealth(name, node, self._bootstrap, link), link
                )
            whereabouts = AddressHealth(name, node, self._bootstrap, self._node_moved)
            return XrayWireGuardDialer(name, node, whereabouts, self._mark, self._xray)
        health = TcpHealth(name, node, self._mark, self._bootstrap, self._node_moved)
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
