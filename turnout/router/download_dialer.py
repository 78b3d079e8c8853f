"""Connections of Turnout's own, for downloads: by a chosen route, or by the one the rules give."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from turnout.config.groups import why_empty
from turnout.core.app_protocols import Candidates
from turnout.core.classifier import Classifier
from turnout.core.facts import Fact
from turnout.core.private import is_private_host
from turnout.core.protocols import Dialer, Refusal, Refused, Stream
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Verdict
from turnout.nodes.wireguard import WireGuard
from turnout.router.flow import Flow
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot
from turnout.router.standalone import Standalone
from turnout.upstream.download import is_inside

_PROTOCOLS: dict[int, Candidates] = {80: ("http",), 443: ("tls",)}


class DownloadDialer:
    """`start` brings up a route's node, where no daemon has done so."""

    def __init__(
        self,
        judge: Judge,
        dialer: Callable[[str], Dialer],
        start: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        self._judge, self._dialer, self._start = judge, dialer, start

    async def connect(
        self, via: str | None, host: str, port: int, *, public_only: bool = False
    ) -> Stream:
        """Dials a host. With `public_only` its addresses are checked, and those are dialled."""
        checkpoint = self._judge.changes.checkpoint()
        while True:
            dialer, hosts = await self._select_dialer(via, host, port, public_only)
            if checkpoint.advance():
                continue
            stream = await dialer.connect(hosts, port)
            if not checkpoint.advance():
                return stream
            stream.socket.close()

    async def _select_dialer(
        self, via: str | None, host: str, port: int, public_only: bool
    ) -> tuple[Dialer, Sequence[str]]:
        snapshot = self._judge.snapshot.without_overrides()
        judge, flow = self._begin(snapshot, host, port)
        if via is not None:
            flow.verdict, flow.addresses = snapshot.as_chosen(Verdict(via, None)), ()
            flow.route = snapshot.route(flow.verdict, flow.facts)
        else:
            await self._settle(judge, flow)
            if Fact.LIST in flow.unsettled and _is_dead_end(snapshot, flow):
                loaded = await asyncio.to_thread(_without_unloaded, snapshot)
                judge, flow = self._begin(loaded, host, port)
                await self._settle(judge, flow)
        if flow.route == BLOCK:
            cause = "the rules block it; give it a `via`"
            if flow.verdict.action == DIRECT:
                cause = "the kill switch is in lockdown, which blocks direct traffic"
            raise Refused(Refusal.BLOCKED, cause)
        if flow.route == TUNNEL:
            cause = "it takes the tunnel and no node is selected; add one, or use `via: direct`"
            raise Refused(Refusal.NODE_DOWN, cause)
        await self._bring_up(flow.route)
        group = snapshot.config.groups.get(flow.route)
        if group and (why := why_empty(group)):
            raise Refused(Refusal.NODE_DOWN, f"group {flow.route} is down: {why}")
        dialer = self._dialer(flow.route)
        hosts = await judge.hosts(flow, dialer.takes_names and not public_only)
        if public_only and any(map(is_inside, hosts)):
            raise Refused(Refusal.BLOCKED, "a redirect led to it, and it has a private address")
        return dialer, hosts

    def _begin(self, snapshot: Snapshot, host: str, port: int) -> tuple[Judge, Flow]:
        judge = self._judge.under(snapshot)
        flow = Flow("download", "tcp", ("127.0.0.1", 0), host, port)
        judge.begin(flow)
        flow.facts.mac = flow.facts.owner = None
        judge.take_protocol(flow, _PROTOCOLS.get(port, ("tls", "http")))
        return judge, flow

    async def _settle(self, judge: Judge, flow: Flow) -> None:
        if judge.evaluate(flow) & Fact.ADDRESS:
            await self._bring_up(judge.name_route(flow.facts).route)
        await judge.settle(flow)

    async def _bring_up(self, route: str) -> None:
        if self._start is not None and route not in (DIRECT, BLOCK, TUNNEL):
            await self._start(route)


@contextlib.asynccontextmanager
async def without_daemon(snapshot: Snapshot) -> AsyncIterator[DownloadDialer]:
    """A dialer for a command that downloads while no daemon runs."""
    parts = Standalone(snapshot)
    try:
        yield DownloadDialer(parts.judge, parts.dialer, parts.start)
    finally:
        await parts.close()


def _is_dead_end(snapshot: Snapshot, flow: Flow) -> bool:
    """Whether the route that a missing list forces could never fetch that list."""
    node = snapshot.config.nodes.get(snapshot.config.follow_choices(flow.route))
    is_partial = isinstance(node, WireGuard) and not node.is_full_tunnel()
    group = snapshot.config.groups.get(flow.route)
    is_empty = bool(group and snapshot.config.nodes and not group.usable_nodes)
    return flow.route in (BLOCK, TUNNEL) or is_partial or is_empty or is_private_host(flow.host)


def _without_unloaded(snapshot: Snapshot) -> Snapshot:
    old = snapshot.classifier
    skipped = {
        number
        for number, rule in enumerate(old.rules, 1)
        if any(old.sets[name] is None for name in rule.sets)
    }
    return Snapshot(
        snapshot.config,
        Classifier(old.rules, old.mode, old.sets, skipped, old.aliases, old.circumstances),
    )
