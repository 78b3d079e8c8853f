"""Builds the daemon's parts, and applies each snapshot to them or rolls it back.

No flow that was open before a change is ended until the change has been saved.
"""

import logging
import sys
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from turnout.apps.catalog import Catalog
from turnout.apps.model import App
from turnout.apps.owners.lookup import Owners
from turnout.config.chains import usable_fronts, vias_in_force, ways
from turnout.config.groups import routes_in_use
from turnout.config.host_support import require_host_support
from turnout.config.own_ports import OwnPorts
from turnout.core.addresses import Endpoint
from turnout.core.errors import Failure
from turnout.core.facts import Transport
from turnout.core.neighbour_table import neighbour_table
from turnout.dns.resolver import NameResolver
from turnout.fastpath.bridge import attach_fast_path
from turnout.fastpath.reply_cache_policy import steadiness
from turnout.gateway.dns_port import DnsPort
from turnout.gateway.host import Host, HostParts, has_leftovers, needs_host, own_mark
from turnout.gateway.hosts_file import HostsFile
from turnout.gateway.learned_names import recall
from turnout.proxy.server import ProxyServer
from turnout.relay import make_relay
from turnout.router.changes import Changes
from turnout.router.devices import Devices
from turnout.router.local import is_ours
from turnout.router.probes import Prober
from turnout.router.router import Router
from turnout.router.snapshot import Snapshot
from turnout.router.stand_in_pool import StandInPool
from turnout.upstream.chain.front import fronts_of
from turnout.upstream.groups import Groups
from turnout.upstream.manager import Upstreams

log = logging.getLogger(__name__)


class Runtime:
    def __init__(self, state: Path, snapshot: Snapshot, on_repaired: Callable[[str], None]) -> None:
        self._state, self._on_repaired = state, on_repaired
        mark = own_mark()
        self.catalog = Catalog()
        self._app_warnings: set[str] = set()
        self.owners = Owners(self._installed_apps, state)
        self._own_ports = OwnPorts(snapshot.config.proxy, snapshot.config.dns)
        self.upstreams = Upstreams(
            mark,
            lambda name: self.resolver.bootstrap(name, fresh=True),
            lambda address, port: self._own_ports.holds(address, port, is_ours),
        )
        changes = Changes()
        self.groups = Groups(
            self.upstreams,
            lambda *probe: self.prober.measure(*probe),
            changes.answers_went_stale,
        )
        self.router = Router(
            snapshot,
            self.groups.dialer,
            make_relay(),
            self.owners,
            lambda: self.resolver,
            mark,
            self.groups,
            changes,
            self._enforce,
        )
        self.devices = Devices(neighbour_table, lambda: self.router.snapshot.config.devices)
        self.router.table.devices = self.devices
        self._fast_path = attach_fast_path(self.router, mark)
        self._stand_ins = StandInPool(state, self.router.judge.observed.note_stand_in)
        self.router.judge.stand_ins = self._stand_ins
        self.resolver: NameResolver = NameResolver(
            self.router,
            self.router,
            snapshot.config.dns,
            families=self.router.query_judge,
            steadiness=partial(steadiness, self.router.judge),
            intended_server=self._intended_server,
            sets=snapshot.dns_sets,
            on_blocked=self.router.table.note_blocked_name,
            on_stale=self._fast_path.leases.revoke if self._fast_path else lambda: None,
        )
        self.prober: Prober = Prober(self.upstreams.dialer, self.resolver)
        changes.on_stale_answers(self.resolver.ready.clear)
        self.proxy = ProxyServer(self.router, self._fast_path)
        self.dns_port = DnsPort(self.resolver)
        self.host: Host | None = None
        self._hosts_file = HostsFile(self.router.judge, self._enforce)
        self._ways = ways(snapshot.config)  # as open flows know them
        self._has_leftovers = False  # the network may hold changes that no host owns
        self.is_unsettled = False  # a switch was neither completed nor undone

    async def start(self, snapshot: Snapshot) -> None:
        require_host_support(snapshot.config)
        await self._use(snapshot)
        self._stand_ins.recall()
        if needs_host(snapshot.config):
            # Before any port opens, or a flow to a tunnelled name's address would have no name.
            recall(self._state, self.router.judge.observed)
        with self.router.starting():
            await self._listen(snapshot)
            self._has_leftovers = has_leftovers(self._state)
            await self._adopt(snapshot)
        await self._finish()

    async def switch(
        self,
        snapshot: Snapshot,
        on_kept: Callable[[], None],
        save: Callable[[], Awaitable[None]] | None = None,
    ) -> int:
        """Applies a snapshot, saves it and ends the flows that it reroutes. Returns their number.

        Until `save` has returned, any failure brings the old snapshot back. After that the change
        stays, and `on_kept` is called even if the rest fails. Where neither could be completed,
        `is_unsettled` is left set, and switching again completes it.
        """
        try:
            await self._apply_or_roll_back(snapshot, save)
            try:
                return await self._finish()
            except (OSError, Failure) as error:
                raise Failure(
                    f"the change is made but incomplete: {error}; trying again"
                ) from error
            finally:
                on_kept()
        except OSError as error:
            raise Failure(f"cannot apply the change: {error.strerror or error}") from error

    async def _apply_or_roll_back(
        self, snapshot: Snapshot, save: Callable[[], Awaitable[None]] | None
    ) -> None:
        """Ends no flow that was open before, since the change can still fail."""
        require_host_support(snapshot.config)
        before, began = self.router.snapshot, time.time()
        self.is_unsettled = True
        try:
            await self._listen(snapshot)
            await self._adopt(snapshot)
            if save is not None:
                await save()
        except Exception:
            await self._listen(before)
            await self._adopt(before)
            rejected = _differing(ways(snapshot.config), ways(before.config))
            self.router.end_flows_since(began, rejected)
            await self._finish(keep_guard=None)
            raise

    async def _finish(self, keep_guard: bool | None = False) -> int:
        """Ends what the snapshot in use has no place for, and returns the number of such flows."""
        config = self.router.snapshot.config
        if not config.gateway.enabled:
            self.router.end_flows_from("tun")  # while the link can still carry their resets
        had_old_links = await self.upstreams.release_old_links()
        if not needs_host(config):
            await self._restore_network(keep_guard)
        elif had_old_links and self.host is not None:
            await self.host.apply()
        changed = _differing(self._ways, ways(config))
        in_kernel = await self.host.judge_again(changed) if self.host else 0
        ended = in_kernel + await self.router.judge_again(changed)
        ended += self._end_flows_behind_lost_fronts(changed)
        self._ways, self.is_unsettled = ways(config), False
        return ended

    def _end_flows_behind_lost_fronts(self, changed: set[str]) -> int:
        """A subscription's node may leave a front group while the chain itself stays the same."""
        config, moments = self.router.snapshot.config, {}
        for name, front in self.upstreams.fronts().items():
            until = front.keep_only(usable_fronts(config, name) - changed)
            if until is not None and name not in changed:
                moments[name] = until
        return self.router.end_flows_until(moments)

    async def stop(self, keep_guard: bool | None) -> None:
        await self.proxy.close()
        await self.dns_port.close()
        # Before the steering goes, so that clients still get their resets.
        self.router.close()
        self.router.relay.close()
        self.owners.close()
        self._stand_ins.close()
        try:
            await self.groups.close()
            await self.resolver.close()
            await self.upstreams.close()
        finally:
            await self._stop_host(keep_guard)

    async def _enforce(self, addresses: Sequence[str]) -> None:
        if self.host is not None:
            await self.host.learn(addresses)

    def _intended_server(self, asker: Endpoint, transport: Transport) -> str | None:
        return self.host.intended_server(asker, transport) if self.host else None

    def _installed_apps(self, uids: Collection[int]) -> list[App]:
        apps = self.catalog.apps(uids)
        for warning in set(self.catalog.warnings) - self._app_warnings:
            log.warning("%s", warning)
        self._app_warnings = set(self.catalog.warnings)
        return apps

    async def _listen(self, snapshot: Snapshot) -> None:
        await self.proxy.apply(snapshot.config.proxy)
        await self.dns_port.apply(snapshot.config.dns)
        self.router.own_listeners = [listener[1:] for listener in self.proxy.listeners]
        self._name_own_resolvers()

    def _name_own_resolvers(self) -> None:
        own = [self.dns_port.endpoint] if self.dns_port.endpoint else []
        own += self.host.dns_endpoints if self.host else []
        self.resolver.set_own_endpoints(own, is_ours)

    async def _adopt(self, snapshot: Snapshot) -> None:
        config = snapshot.config
        if self.host is None and needs_host(config):
            # Protection first: starting the nodes can take a second or two.
            await self._use(snapshot)
            await self._start_host()
        in_use = routes_in_use(config)
        fronts = fronts_of(vias_in_force(config), self.groups, self.resolver)
        self._own_ports = OwnPorts(config.proxy, config.dns)
        changed = await self.upstreams.apply(config.nodes, config.nodes.keys() & in_use, fronts)
        changed |= _differing(self._ways, ways(config))
        self.resolver.configure(config.dns, changed, snapshot.dns_sets)
        for name in changed:
            self.prober.latencies_ms.pop(name, None)
        self.groups.configure(config, changed)
        await self.groups.settled()
        await self._use(snapshot)
        if self.host is not None and needs_host(config):
            await self.host.apply()
        self._name_own_resolvers()

    async def _use(self, snapshot: Snapshot) -> None:
        await self.owners.configure(snapshot.rule_keys)
        self.router.judge.use(snapshot)

    async def _restore_network(self, keep_guard: bool | None) -> None:
        if self.host is None and self._has_leftovers:
            await self._start_host()  # so that closing it undoes what was left
        self._has_leftovers = self.host is not None
        await self._stop_host(keep_guard)
        self._has_leftovers = False
        self._name_own_resolvers()

    async def _start_host(self) -> None:
        await self._hosts_file.teach()  # before the first flow is captured
        self._hosts_file.follow()
        self.host = make_host(
            HostParts(
                self._state,
                self.router,
                self.resolver,
                self.upstreams,
                self.dns_port,
                self._on_repaired,
                self._fast_path,
            )
        )
        await self.host.apply()
        self._name_own_resolvers()

    async def _stop_host(self, keep_guard: bool | None) -> None:
        self._hosts_file.close()
        host, self.host = self.host, None
        if host is not None:
            await host.close(keep_guard)


def make_host(parts: HostParts) -> Host:
    if sys.platform == "darwin":
        from turnout.gateway.darwin.host import DarwinHost

        return DarwinHost(parts)
    if sys.platform != "linux":
        raise Failure("the gateway and the kill switch work only on Linux and macOS")
    from turnout.gateway.linux.host import LinuxHost

    return LinuxHost(parts)


def _differing(nodes: Mapping[str, object], others: Mapping[str, object]) -> set[str]:
    return {name for name, node in nodes.items() if others.get(name) != node}
