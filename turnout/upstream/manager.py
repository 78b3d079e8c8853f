"""Keeps a dialer for each route, in step with the configured nodes."""

import asyncio
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.core.protocols import Dialer, Exit, Refusal, Refused
from turnout.core.tasks import supervise
from turnout.core.text import printable
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.nodes.interface import LINUX_ONLY, Interface
from turnout.nodes.model import ChildNode, HttpProxy, Node, SocksProxy, Withdrawn
from turnout.nodes.wireguard import WireGuard
from turnout.relay import Relay, make_relay
from turnout.upstream.chain.front import Chained, Front
from turnout.upstream.direct import DirectDialer
from turnout.upstream.engine import builds
from turnout.upstream.engine.child import Engine, Target
from turnout.upstream.engine.dialer import EngineDialer
from turnout.upstream.engine.installed import engine_for
from turnout.upstream.engine.pool import EnginePool
from turnout.upstream.health import Bootstrap, IsOwnPort, ServerHealth, Unusable
from turnout.upstream.node_dialer import NodeDialer, UnusableDialer
from turnout.upstream.programs import SLOW_START
from turnout.upstream.proxies import HttpDialer, SocksDialer
from turnout.upstream.wireguard.dialer import EngineWireGuardDialer, LinkDialer
from turnout.upstream.wireguard.health import AddressHealth, HandshakeHealth

if TYPE_CHECKING:
    from turnout.upstream.interface.dialer_linux import ForeignLink
    from turnout.upstream.wireguard.link_linux import Link, Links

MAX_EAGER_NODES: Final = 16  # with more, one that is not in use waits for its first flow
PROBE_TURN: Final = 0.1
FIRST_VERSION_RETRY: Final = 2.0  # for an engine that failed to tell its version; it doubles
MAX_VERSION_RETRY: Final = 600.0


class Upstreams:
    """`mark` goes on every socket, a child's too. Only `bootstrap` resolves the nodes' names."""

    def __init__(
        self,
        mark: int | None,
        bootstrap: Bootstrap,
        is_own_port: IsOwnPort = lambda _address, _port: False,
    ) -> None:
        self._fronts: Mapping[str, Front] = {}
        self._relay: Relay | None = None  # made for the first chained node that needs it
        self._mark, self._bootstrap, self._is_own_port = mark, bootstrap, is_own_port
        self._direct = DirectDialer(mark)
        self._dialers: dict[str, NodeDialer[Node]] = {}
        self._turns: list[asyncio.TimerHandle] = []
        self._engines_changed = asyncio.Event()
        self._pool = EnginePool(mark, bootstrap, self._targets, self._engines_changed.set)
        self._follower: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()  # over the choice of engines and the dialers that follow it
        self._for_engines: dict[str, ChildNode] = {}
        self._reserve = self._pool.reserve
        self._unusable: dict[str, str] = {}
        self._links: Links | None = None
        self._old_links: dict[tuple[str, Node], Link] = {}  # suspended
        self._foreign: dict[tuple[str, Node], ForeignLink] = {}  # old nodes' too
        self.on_exit_changed: Callable[[], None] = lambda: None
        if mark is not None and sys.platform == "linux":
            from turnout.upstream.wireguard import link_linux

            self._links = link_linux.Links(mark)

    async def apply(
        self,
        nodes: Mapping[str, Node],
        in_use: Collection[str] = (),
        fronts: Mapping[str, Front] | None = None,
    ) -> set[str]:
        """Switches to `nodes`, and returns the names whose node changed or went.

        `in_use` names those that are selected or that a rule names, and `fronts` what the chained
        ones are reached through. The WireGuard links of the old nodes stay until
        `release_old_links`, so that switching back loses no flow.
        """
        if self._follower is None:
            self._follower = supervise("follow the installed engines", self._follow_engines)
        async with self._lock:
            return await self._apply(nodes, in_use, fronts or {})

    async def _apply(
        self, nodes: Mapping[str, Node], in_use: Collection[str], fronts: Mapping[str, Front]
    ) -> set[str]:
        eager = _eager(nodes, in_use, fronts)
        linked = await self._linkable(
            {name: nodes[name] for name in nodes if name in eager and name not in fronts}
        )
        self._for_engines = {
            n: node for n, node in nodes.items() if isinstance(node, ChildNode) and n not in linked
        }
        if self._links and any(isinstance(node, Interface) for node in nodes.values()):
            await self._links.sweep()
        builds.forget_failures()
        await self._choose_engines()
        outdated = {name for name, old in self._dialers.items() if nodes.get(name) != old.node}
        outdated |= {name for name in self._dialers if fronts.get(name) != self._fronts.get(name)}
        outdated |= {name for name, old in self._dialers.items() if _has_become_a_loop(old)}
        # An engine may have been installed since.
        retried = {name for name, old in self._dialers.items() if self._may_recover(old)}
        self._reserve.hold(
            {n: v for n, v in self._reserve.nodes.items() if nodes.get(n) == v and n not in fronts}
        )
        # The old device stops first: two with one key would take the session from each other.
        stopped = await self._drop(outdated | retried)
        if len(linked) + len(self._old_links) > len(marks.EXITS):
            await self.release_old_links()
        added, self._fronts = [], fronts
        for name, node in nodes.items():
            # The reserve looks its nodes up directly, so it never holds a chained one.
            if (name in eager or name in fronts) and name not in self._dialers:
                self._dialers[name] = self._make(name, node, name in linked)
                added.append(self._dialers[name])
        self._reserve.hold({n: node for n, node in nodes.items() if n not in self._dialers})
        for name, dialer in self._dialers.items():
            if name in eager and not dialer.health.vigilant:
                dialer.suspect()
            dialer.health.vigilant = name in eager
        # All the addresses first, so that one child serves them; it starts while they are probed.
        for dialer in added:
            await dialer.health.located.wait()
        self._pool.refresh()
        for dialer in added:
            await dialer.health.judged.wait()
        for link in self._open_links().values():
            await link.tried.wait()
        await self._pool.settled()
        await asyncio.gather(*stopped, return_exceptions=True)
        return outdated

    async def release_old_links(self) -> bool:
        """Removes the links of nodes that changed or went, and says whether there were any."""
        unused = self._foreign.keys() - {(name, d.node) for name, d in self._dialers.items()}
        had_any = bool(self._old_links or unused)
        for key in unused:
            await self._foreign.pop(key).close()
        while self._old_links:
            await self._old_links.popitem()[1].close()
        return had_any

    def dialer(self, route: str) -> Dialer:
        if route == DIRECT:
            return self._direct
        if route in self._reserve.nodes:
            self._dialers[route] = self._make(route, self._reserve.take(route), linked=False)
            self._dialers[route].health.vigilant = False
        if route not in self._dialers:
            raise Refused(Refusal.NODE_DOWN, _missing(route))
        return self._dialers[route]

    def problem(self, name: str) -> str | None:
        """Why the route carries nothing right now, if so."""
        if name in self._dialers:
            return self._dialers[name].problem()
        if name in self._reserve.nodes:
            return self._unusable.get(name)
        return None if name == DIRECT else _missing(name)

    def fronts(self) -> dict[str, Front]:
        """Of the chained nodes."""
        return {name: d.front for name, d in self._dialers.items() if isinstance(d, Chained)}

    def is_untried(self, name: str) -> bool:
        """Whether the node has no `problem` only because nothing has probed it."""
        return name in self._reserve.nodes and name not in self._unusable

    def suspect(self, name: str) -> None:
        if name in self._dialers:
            self._dialers[name].suspect()

    def has_handshake(self, name: str) -> bool:
        """Whether the node is a WireGuard link whose server has accepted its key."""
        dialer = self._dialers.get(name)
        if not isinstance(dialer, LinkDialer):
            return False
        return dialer.health.judged.is_set() and not dialer.problem()

    def exits(self) -> dict[str, Exit]:
        """The nodes whose traffic the kernel can carry, by name.

        An old link is listed under a name that no route has, so the firewall keeps its flows.
        """
        old = {f"{name} ({link.exit.link})": link for (name, _), link in self._old_links.items()}
        exits = {name: link.exit for name, link in (self._open_links() | old).items()}
        for (name, node), foreign in self._foreign.items():
            if way := foreign.exit:
                is_current = name in self._dialers and self._dialers[name].node == node
                exits[name if is_current else f"{name} ({way.mark:#x})"] = way
        return exits

    async def repair(self) -> list[str]:
        """Puts back what is missing of the WireGuard links, and names it."""
        return [part for link in self._open_links().values() for part in await link.repair()]

    def network_changed(self) -> None:
        """Probes the nodes again. Those of a big group take turns, unless a flow asks sooner."""
        for timer in self._turns:
            timer.cancel()
        self._turns, loop = [], asyncio.get_running_loop()
        for dialer in self._dialers.values():
            if dialer.health.vigilant:
                dialer.health.network_changed()
            else:
                delay = len(self._turns) * PROBE_TURN
                self._turns.append(loop.call_later(delay, dialer.health.network_changed))

    def servers(self) -> dict[str, str]:
        """Where the nodes in use are. WireGuard has no connection to lose, and is left out."""
        return {
            name: found[0] for name, d in self._dialers.items() if (found := d.health.addresses)
        }

    def reconnect(self, names: Collection[str]) -> None:
        """Replaces the engine children that may hold connections to these nodes."""
        dialers = (self._dialers[name] for name in names)
        for engine in {d.engine for d in dialers if isinstance(d, EngineDialer)}:
            self._pool[engine].replace_child()

    def uplinks_changed(self) -> None:
        """Replaces the engine children that are bound to the wrong link."""
        self._pool.refresh()

    async def close(self) -> None:
        if self._follower:
            self._follower.cancel()
            await asyncio.wait([self._follower])
        self._reserve.hold({})
        stopped = await self._drop(set(self._dialers))
        await self.release_old_links()
        await self._pool.close()
        if self._relay:
            self._relay.close()
        await asyncio.gather(*stopped, return_exceptions=True)

    async def _follow_engines(self) -> None:
        """Moves nodes when an engine tells its version late, or turns out to have changed."""
        loop, delay = asyncio.get_running_loop(), FIRST_VERSION_RETRY

        def on_answer() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._engines_changed.set)

        builds.listeners.add(on_answer)
        try:
            while True:
                try:
                    async with asyncio.timeout(delay if builds.has_failures() else None):
                        await self._engines_changed.wait()
                except TimeoutError:
                    delay = min(2 * delay, MAX_VERSION_RETRY)
                    builds.forget_failures()
                async with self._lock:
                    await self._choose_engines()
                    for name, old in list(self._dialers.items()):
                        if self._may_recover(old):
                            old.stop()
                            self._dialers[name] = self._make(name, old.node, linked=False)
                            self._dialers[name].health.vigilant = old.health.vigilant
                    self._pool.refresh()
        finally:
            builds.listeners.discard(on_answer)

    async def _choose_engines(self) -> None:
        self._engines_changed.clear()
        self._unusable = await asyncio.to_thread(_unusable, self._for_engines)
        await self._pool.choose_again()
        for dialer in self._dialers.values():
            if isinstance(dialer, EngineDialer):
                dialer.choose_again()

    async def _linkable(self, nodes: Mapping[str, Node]) -> set[str]:
        """The WireGuard nodes that get a link. The others run inside an engine."""
        names = {
            n for n, node in nodes.items() if isinstance(node, WireGuard) and not node.reserved
        }
        return names if self._links and await self._links.prepare(bool(names)) else set()

    def _open_links(self) -> dict[str, "Link"]:
        return {name: d.link for name, d in self._dialers.items() if isinstance(d, LinkDialer)}

    async def _drop(self, names: set[str]) -> list[asyncio.Task[None]]:
        links = {name: link for name, link in self._open_links().items() if name in names}
        stopped = [task for name in names for task in self._dialers[name].stop()]
        for name, link in links.items():
            await link.suspend()
            self._old_links[name, self._dialers[name].node] = link
        for name in names:
            del self._dialers[name]
        return stopped

    def _may_recover(self, dialer: NodeDialer[Node]) -> bool:
        if isinstance(dialer.node, Interface | Withdrawn):
            return False
        problem = self._unusable.get(dialer.name)
        return isinstance(dialer, UnusableDialer) and dialer.problem() != problem

    def _make(self, name: str, node: Node, linked: bool) -> NodeDialer[Node]:
        mark, bootstrap, moved = self._mark, self._bootstrap, self._node_moved
        if isinstance(node, Withdrawn):
            return UnusableDialer(name, node, Unusable(name, node.reason), mark)
        if name in self._fronts:
            return self._make_chained(name, node)
        if isinstance(node, SocksProxy | HttpProxy):
            kind = SocksDialer if isinstance(node, SocksProxy) else HttpDialer
            health = ServerHealth(
                name, node, mark, bootstrap, lambda: None, None, self._is_own_port
            )
            return kind(name, node, health, mark)
        if isinstance(node, Interface):
            return self._make_for_interface(name, node)
        if isinstance(node, WireGuard) and linked and self._links:
            if link := self._old_links.pop((name, node), None):
                link.resume()
            else:
                link = self._links.open(name, node)
            return LinkDialer(name, node, HandshakeHealth(name, node, bootstrap, link), link)
        try:
            engine = engine_for(node, wait=0)
        except Failure as failure:
            return UnusableDialer(name, node, Unusable(name, _explained(node, failure)), mark)
        if isinstance(node, WireGuard):
            whereabouts = AddressHealth(name, node, bootstrap, moved)
            return EngineWireGuardDialer(name, node, whereabouts, mark, self._pool, engine)
        known = self._reserve.address_of(node.host)
        health = ServerHealth(name, node, mark, bootstrap, moved, known, self._is_own_port)
        return EngineDialer(name, node, health, mark, self._pool, engine)

    def _make_chained(self, name: str, node: Node) -> NodeDialer[Node]:
        from turnout.upstream.chain import dialers

        front, mark = self._fronts[name], self._mark
        if isinstance(node, SocksProxy):
            return dialers.ChainedSocksDialer(name, node, front)
        if isinstance(node, HttpProxy):
            return dialers.ChainedHttpDialer(name, node, front)
        assert isinstance(node, ChildNode)  # the loader gives an interface no front
        try:
            parts = front, mark, self._pool, engine_for(node, wait=0), self._chain_relay
        except Failure as failure:
            return UnusableDialer(name, node, Unusable(name, _explained(node, failure)), mark)
        if isinstance(node, WireGuard):
            return dialers.ChainedWireGuardDialer(name, node, *parts)
        return dialers.ChainedEngineDialer(name, node, *parts)

    def _chain_relay(self) -> Relay:
        self._relay = self._relay or make_relay()
        return self._relay

    def _make_for_interface(self, name: str, node: Interface) -> NodeDialer[Node]:
        if sys.platform != "linux":
            return UnusableDialer(name, node, Unusable(name, LINUX_ONLY), self._mark)
        from turnout.upstream.interface import dialer_linux

        if (name, node) not in self._foreign:
            if slot := self._links.claim(name) if self._links else None:
                slot.entrance = node.link
            link = dialer_linux.ForeignLink(node.link, slot, lambda: self.on_exit_changed())
            self._foreign[name, node] = link
        return dialer_linux.InterfaceDialer(name, node, self._foreign[name, node])

    def _node_moved(self) -> None:
        # While new nodes are being located, a refresh for all of them at once is about to come.
        located = all(dialer.health.located.is_set() for dialer in self._dialers.values())
        if located and self._reserve.quiet.is_set():
            self._pool.refresh()

    def _targets(self, engine: Engine) -> set[Target]:
        dialers = (d for d in self._dialers.values() if isinstance(d, EngineDialer))
        carried = (d for d in dialers if d.engine is engine and not d.objection)
        return {target for d in carried if (target := d.target)}


def _has_become_a_loop(dialer: NodeDialer[Node]) -> bool:
    """Whether Turnout has moved one of its own ports to where a working node's server was."""
    health = dialer.health
    return isinstance(health, ServerHealth) and not health.problem and health.leads_back()


def _unusable(nodes: Mapping[str, ChildNode]) -> dict[str, str]:
    """Why no engine can carry each node. It waits a while for the engines' versions."""
    reasons = {}
    for name, node in nodes.items():
        try:
            engine_for(node, wait=SLOW_START)
        except Failure as failure:
            reasons[name] = _explained(node, failure)
    return reasons


def _explained(node: Node, failure: Failure) -> str:
    why = "without a WireGuard link it needs an engine; " if isinstance(node, WireGuard) else ""
    return f"{why}{failure}"


def _eager(
    nodes: Mapping[str, Node], in_use: Collection[str], fronts: Mapping[str, Front]
) -> set[str]:
    """The nodes to start now. WireGuard is counted apart, as only these can get a link."""
    wireguard = {name for name, node in nodes.items() if isinstance(node, WireGuard)}
    few = (
        names for names in (wireguard, nodes.keys() - wireguard) if len(names) <= MAX_EAGER_NODES
    )
    serverless = (name for name, node in nodes.items() if isinstance(node, Interface | Withdrawn))
    eager = set(in_use).union(serverless, *few)
    while more := {fronts[name].name for name in eager & fronts.keys()} - eager:
        eager |= more
    return eager


def _missing(route: str) -> str:
    if route == TUNNEL:
        return "no node is selected"
    return f"there is no node named {printable(route)}"
