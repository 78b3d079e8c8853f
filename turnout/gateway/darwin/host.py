"""The gateway and the kill switch on macOS: keeps the system matching the snapshot."""

import asyncio
import contextlib
import logging
import socket
import struct
import time
from collections.abc import Callable, Collection, Sequence

from turnout.control.messages import KernelStatus
from turnout.core.addresses import Endpoint
from turnout.core.errors import Failure
from turnout.core.facts import Transport
from turnout.core.networks import KnownLink
from turnout.dns import services_darwin
from turnout.firewall.journal import Journal
from turnout.firewall.pf import Pf
from turnout.firewall.policy import Capture, Guests, Steering
from turnout.gateway.firewall_sync import FirewallSync
from turnout.gateway.host import HostParts
from turnout.gateway.learned_names import LearnedNames
from turnout.gateway.policy import Planner
from turnout.gateway.reconciler import Reconciler, kernel_status
from turnout.router import local
from turnout.router.flow import Flow
from turnout.router.snapshot import Snapshot
from turnout.tun import routes_darwin
from turnout.tun.gateway_darwin import Gateway
from turnout.tun.restore_darwin import enter_boot, open_journal, restore
from turnout.tun.routes_darwin import Route, Survey, parse_listening_ports
from turnout.tun.system_darwin import Mac
from turnout.upstream.uplinks import Way, uplinks

# struct rt_msghdr of net/route.h, up to rtm_flags. All messages begin with length, version, type.
_HEADER = struct.Struct("=3xB4xI")
_ROUTE_CHANGES = (0x1, 0x2, 0x3)  # RTM_ADD, RTM_DELETE, RTM_CHANGE
_LINK_CHANGES = (0xC, 0xD, 0xE)  # RTM_NEWADDR, RTM_DELADDR, RTM_IFINFO
_PER_HOST = 0x400 | 0x20000  # RTF_LLINFO, RTF_WASCLONED: these come and go with the traffic
_READS_PER_TURN = 64

log = logging.getLogger(__name__)

PF_CHECK_SECONDS = 3.0  # pf announces no change and expires no entry
_FAR_AWAY = {4: "203.0.113.1", 6: "2001:db8::1"}  # only looked up in the routes


def is_change(message: bytes) -> bool:
    if len(message) < _HEADER.size:
        return False
    kind, flags = _HEADER.unpack_from(message)
    return kind in _LINK_CHANGES or (kind in _ROUTE_CHANGES and not flags & _PER_HOST)


class Watcher:
    """Hears on the routing socket that a route, an address or a link has changed."""

    def __init__(self, routing: socket.socket, on_change: Callable[[], None]) -> None:
        self._socket, self._on_change = routing, on_change
        self._loop = asyncio.get_running_loop()
        routing.setblocking(False)
        self._loop.add_reader(routing.fileno(), self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                if is_change(self._socket.recv(2048)):
                    self._on_change()
            except BlockingIOError:
                return
            except OSError:  # messages were lost
                self._on_change()
                return


class DarwinHost:
    def __init__(
        self, parts: HostParts, mac: Mac | None = None, make_pf: Callable[[Journal], Pf] = Pf
    ) -> None:
        self._parts, self._router, self._mac = parts, parts.router, mac or Mac()
        _check_settings(parts.router.snapshot)
        self._lock = self._mac.claim()
        self._journal = open_journal(parts.state)
        try:
            enter_boot(self._journal, self._mac)
            self._pf = make_pf(self._journal)
        except Failure:
            self._lock.close()
            raise
        self._firewall_sync = FirewallSync(parts.router.judge, self._pf)
        self._planner = Planner()
        self._reconciler = Reconciler(
            self._check_pf, self._tidy, self._repair, parts.network_changed
        )
        self._change_lock = asyncio.Lock()
        self._upkeep = contextlib.AsyncExitStack()
        self._gateway: Gateway | None = None
        self._survey = Survey(())
        self._default_routes: tuple[tuple[Route, str], ...] = ()  # each with our address on it
        self._began = self._tampered = False
        self._found_guard = True  # until pf says otherwise, a failed start opens nothing
        self._pf_checked = time.monotonic()
        self._dns_set_for: object = None
        self._flushed_for: Snapshot | None = None

    @property
    def dns_endpoints(self) -> list[Endpoint]:
        return [(self._gateway.addresses[0].peer, 53)] if self._gateway else []

    @property
    def warnings(self) -> list[str]:
        bridges = {route.link for route in self._survey.routes if route.link.startswith("bridge")}
        found = [
            f"gateway.containers: on macOS the rules do not cover the machines behind {name}"
            for name in sorted(bridges)
            if self._router.snapshot.config.gateway.containers
        ]
        return found + ([self._reconciler.problem] if self._reconciler.problem else [])

    async def apply(self) -> None:
        _check_settings(self._router.snapshot)
        async with self._change_lock:
            if not self._began:
                await self._begin()
            await self._match(repair=False)

    async def learn(self, addresses: Sequence[str]) -> None:
        await self._firewall_sync.learn(addresses)

    async def fence(self, links: tuple[KnownLink, ...]) -> None:
        """No network is ever identified here, so there is no trust to keep in."""

    def intended_server(self, asker: Endpoint, transport: Transport) -> str | None:
        return None

    async def judge_again(self, changed_nodes: Collection[str]) -> int:
        """The relayed flows are the router's, and pf's states go with each change of policy."""
        return 0

    async def flows(self) -> list[Flow]:
        return []

    async def busiest_flows(self) -> list[Flow]:
        return []

    async def close_flows(self, ids: Collection[int]) -> list[Flow]:
        return []

    async def status(self) -> KernelStatus:
        return await kernel_status(self._firewall_sync, self._router.judge)

    async def close(self, keep_guard: bool | None) -> None:
        await self._upkeep.aclose()
        async with self._change_lock:
            with self._lock:
                try:
                    await self._firewall_sync.close()
                finally:
                    if self._gateway is not None:
                        await self._gateway.close()
                    self._bind_to(())
                    self._parts.resolver.set_displaced_servers(())
                    keep = self._found_guard if keep_guard is None else keep_guard
                    await asyncio.to_thread(restore, self._journal, self._mac, keep)

    async def _begin(self) -> None:
        self._found_guard = await self._firewall_sync.has_guard()
        self._upkeep.callback(
            Watcher(self._mac.open_routing_socket(), self._reconciler.notice).close
        )
        sockets = await asyncio.to_thread(self._mac.run, "netstat", "-an", "-p", "tcp")
        self._listening_ports = parse_listening_ports(sockets)
        self._learned_names = LearnedNames(self._parts.state, self._router.judge.observed)
        self._upkeep.callback(self._learned_names.close)
        self._reconciler.start(self._upkeep)
        self._began = True

    async def _device(self, survey: Survey) -> Gateway:
        if self._gateway is not None and self._gateway.lost:
            log.warning("the link %s has gone; making it again", self._gateway.name)
            await self._gateway.close()
            self._gateway = None
        if self._gateway is None:
            gateway = Gateway(self._router, self._parts.resolver, self._reconciler.notice)
            try:
                await gateway.open(self._mac, [route.network for route in survey.routes])
            except BaseException:
                await gateway.close()
                raise
            self._gateway = gateway
        return self._gateway

    async def _match(self, repair: bool) -> list[str]:
        """Returns what was missing of the routes."""
        run, snapshot = self._mac.run, self._router.snapshot
        steer = snapshot.config.gateway.enabled
        found = await asyncio.to_thread(routes_darwin.survey, run)
        gateway = await self._device(found)
        survey = self._survey = found.without(gateway.name)
        # Our own sockets need their way out before the halves lead into the utun.
        try:
            await self._journalled(routes_darwin.scope_defaults, survey, steer)
            if steer:
                self._bind_to(survey.ways)
        finally:
            await self._enforce(snapshot, gateway, repair)
        missing = await asyncio.to_thread(
            routes_darwin.ensure, run, gateway.name, gateway.addresses, steer
        )
        if not steer:
            self._bind_to(())
        await self._keep_dns(snapshot, gateway)
        return missing

    async def _journalled(self, change: Callable[..., object], *arguments: object) -> None:
        """On pf's thread, so that only one thread writes the journal."""
        await self._firewall_sync.run_locked(
            lambda: change(self._mac.run, self._journal, *arguments)
        )

    def _bind_to(self, ways: Collection[Way]) -> None:
        if uplinks.use(ways):
            self._parts.upstreams.uplinks_changed()

    async def _enforce(self, snapshot: Snapshot, gateway: Gateway, repair: bool) -> None:
        self._default_routes = tuple(
            (route, source)
            for route in self._survey.defaults
            if (source := local.source_towards(_FAR_AWAY[route.network.version]))
        )
        steering = Steering(
            tun=gateway.name,
            captures=tuple(
                Capture(str(address.network), address.own, port, sniff_port=0, dns_port=53)
                for address, port in zip(gateway.addresses, gateway.relay_ports, strict=True)
            ),
            gateway=snapshot.config.gateway.enabled,
            offload=False,
            paused=snapshot.paused,
            listening_ports=self._listening_ports,
        )
        policy = await asyncio.to_thread(
            self._planner.policy, snapshot, self._survey.on_link, steering, Guests(), ()
        )
        await self._firewall_sync.apply(policy, repair)

    async def _keep_dns(self, snapshot: Snapshot, gateway: Gateway) -> None:
        run, server, resolver = self._mac.run, gateway.addresses[0].peer, self._parts.resolver
        if self._dns_set_for != (now := (server, self._survey, self._default_routes)):
            links = {route.link for route in self._survey.routes if route.is_default}
            displaced = await self._firewall_sync.run_locked(
                lambda: services_darwin.claim(run, self._journal, server, links)
            )
            resolver.set_displaced_servers(displaced)
            self._dns_set_for = now
        if self._flushed_for is not snapshot:
            self._flushed_for = snapshot
            await asyncio.to_thread(services_darwin.flush_caches, run)

    async def _check_pf(self) -> None:
        if (
            self._firewall_sync.policy is None
            or time.monotonic() - self._pf_checked < PF_CHECK_SECONDS
        ):
            return
        self._pf_checked = time.monotonic()
        if await self._firewall_sync.run_locked(self._pf.intact):
            await self._firewall_sync.run_locked(self._pf.expire)
        else:
            self._tampered = True
            self._reconciler.notice()

    async def _repair(self) -> None:
        async with self._change_lock:
            if self._firewall_sync.policy is None:
                return
            before, tampered, self._tampered = self._default_routes, self._tampered, False
            try:
                missing = await self._match(repair=tampered or self._reconciler.problem is not None)
            finally:
                if before != self._default_routes:
                    log.info("the default route changed")
                    self._parts.network_changed()
        if missing := missing + ["pf's rules"] * tampered:
            log.warning("restored what was changed from outside: %s", ", ".join(missing))
            self._parts.on_repaired(", ".join(missing))

    async def _tidy(self) -> None:
        self._dns_set_for = None  # a change in System Settings sends no routing message
        self._learned_names.tidy()


def _check_settings(snapshot: Snapshot) -> None:
    if snapshot.config.gateway.lan:
        raise Failure(
            "gateway.lan works only on Linux. Remove it; other hosts can use the proxy ports"
        )
