"""The gateway and the kill switch on Linux: keeps the kernel matching the snapshot."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from ipaddress import ip_address, ip_network
from socket import IPPROTO_TCP, IPPROTO_UDP

from turnout.config.model import Config
from turnout.control.messages import KernelStatus
from turnout.core.addresses import Endpoint
from turnout.core.errors import Failure
from turnout.core.facts import Transport
from turnout.core.networks import KnownLink
from turnout.core.private import is_private_address
from turnout.core.protocols import Exit
from turnout.ext.packets import Packet
from turnout.firewall import sysctl_linux
from turnout.firewall.boot import save_boot_policy
from turnout.firewall.conntrack_linux import Conntrack, Ends
from turnout.firewall.journal import Journal
from turnout.firewall.nft_text import is_link_name
from turnout.firewall.nftables import Nftables
from turnout.firewall.policy import Capture, ClientSocket, FirewallError, Guests, Policy, Steering
from turnout.firewall.privileges_linux import require_privileges
from turnout.gateway.firewall_sync import FirewallSync
from turnout.gateway.host import HostParts
from turnout.gateway.learned_names import LearnedNames
from turnout.gateway.linux.stranded import Roaming, StrandedClients
from turnout.gateway.linux.system_resolver import NetworkManager, SystemResolver
from turnout.gateway.linux.vpn_clients import VpnClients
from turnout.gateway.linux.watch import Watcher
from turnout.gateway.policy import Planner
from turnout.gateway.reconciler import Reconciler, kernel_status
from turnout.nodes.interface import Interface
from turnout.router.flow import Flow
from turnout.router.local import is_ours
from turnout.router.snapshot import Snapshot
from turnout.tun import routes_linux, survey_linux
from turnout.tun.addressing import Network
from turnout.tun.conntrack_accounting_linux import ConntrackAccounting
from turnout.tun.device_linux import NAME
from turnout.tun.gateway_linux import Gateway
from turnout.tun.kernel_flows_linux import carried, end, forget_uncaptured_queries
from turnout.tun.restore_linux import restore
from turnout.tun.survey_linux import Survey
from turnout.upstream.wireguard.routes_linux import remove_leftovers

log = logging.getLogger(__name__)

OLD_PORTS_SECONDS = 300.0  # by then a connection older than the daemon has shown itself
MANY_RANGES = 500


class LinuxHost:
    def __init__(self, parts: HostParts) -> None:
        require_privileges("the gateway or the kill switch")
        self._parts, self._router = parts, parts.router
        self._exits = parts.upstreams.exits
        self._journal = sysctl_linux.open_journal(parts.state)
        self._firewall = Nftables()
        self._firewall_sync = FirewallSync(parts.router.judge, self._firewall)
        self._planner = Planner()
        self._system_resolver = SystemResolver()
        self._network_manager = NetworkManager()
        self._roaming = Roaming(parts.router, parts.upstreams)
        self._stranded = StrandedClients(parts.router)
        self._lock = asyncio.Lock()
        self._device = contextlib.AsyncExitStack()
        self._upkeep = contextlib.AsyncExitStack()
        self._gateway: Gateway | None = None
        self._captures: tuple[Capture, ...] = ()
        self._survey: survey_linux.Survey | None = None
        self._owns_network = self._found_guard = False
        self._accounting = ConntrackAccounting(parts.router, self._exits)
        self._reconciler = Reconciler(self._tick, self._tidy, self._repair, parts.network_changed)
        self._tampered = False
        self._fenced: tuple[KnownLink, ...] | None = ()
        self._fence_problem: str | None = None
        self._vpn_clients = VpnClients()
        self._client_sockets: frozenset[ClientSocket] = frozenset()
        parts.upstreams.on_exit_changed = lambda: self._notice(False)

    @property
    def dns_endpoints(self) -> list[Endpoint]:
        return [(self._gateway.addresses[0].peer, 53)] if self._gateway else []

    @property
    def warnings(self) -> list[str]:
        links = {link.name for link in self._survey.links} if self._survey else set()
        lan = self._router.snapshot.config.gateway.lan
        found = [f"gateway.lan: there is no link {name}" for name in lan if name not in links]
        obstacle = self._gateway.obstacle if self._gateway else None
        problems = obstacle, self._reconciler.problem, self._fence_problem
        return found + [text for text in problems if text]

    async def apply(self) -> None:
        async with self._lock:
            if self._survey is None:
                await self._begin()
            await self._match(repair=False)
            self._roaming.note_new_nodes()
            await self._keep_system_resolver()

    async def learn(self, addresses: Sequence[str]) -> None:
        await self._firewall_sync.learn(addresses)

    async def fence(self, links: tuple[KnownLink, ...]) -> None:
        if links == self._fenced:
            return
        self._fenced, self._fence_problem = links, None
        try:
            await self._firewall_sync.run_locked(lambda: self._firewall.fence(links))
        except FirewallError as error:
            self._fenced = None
            if links:
                self._fence_problem = (
                    "when the network changes, the old one's `network:` rules may hold for a"
                    f" moment; preventing that needs Linux 5.16 and nftables 1.0.1 ({error})"
                )

    def intended_server(self, asker: Endpoint, transport: Transport) -> str | None:
        return intended_server(self._captures, asker, transport) if self._gateway else None

    async def judge_again(self, changed_nodes: Collection[str]) -> int:
        if self._gateway is None:
            return 0
        known = self._gateway.path.flows
        ended = await known.judge_again(self._exits(), changed_nodes)
        self._accounting.count(ended, known)
        return len(ended)

    async def flows(self) -> list[Flow]:
        return await self._accounting.poll(self._gateway.path.flows) if self._gateway else []

    async def busiest_flows(self) -> list[Flow]:
        gateway = self._gateway
        return await self._accounting.poll_busiest(gateway.path.flows) if gateway else []

    async def close_flows(self, ids: Collection[int]) -> list[Flow]:
        if self._gateway is None:
            return []
        if self._router.snapshot.config.gateway.enabled:
            return await self._accounting.cut(ids, self._gateway.path.flows)
        if any(flow.id in ids for flow in await self.flows()):
            raise Failure("a flow that the kernel carries can only be closed with the gateway on")
        return []

    async def status(self) -> KernelStatus:
        return await kernel_status(self._firewall_sync, self._router.judge)

    async def close(self, keep_guard: bool | None) -> None:
        await self._upkeep.aclose()
        async with self._lock:
            await self._firewall_sync.close()
            await self._device.aclose()
            if not self._owns_network:
                return
            if self._found_guard if keep_guard is None else keep_guard:
                await asyncio.to_thread(routes_linux.remove)
            else:
                await asyncio.to_thread(restore, self._journal)
            await self._system_resolver.release()

    async def _begin(self) -> None:
        self._found_guard = await self._firewall_sync.has_guard()
        self._watcher = Watcher(self._firewall.port_id, self._notice)
        self._upkeep.callback(self._watcher.close)
        self._survey = await asyncio.to_thread(survey_linux.survey)
        # The device's name is the lock against a second instance, so it comes before any change.
        await self._open_device(self._survey)
        self._owns_network = True
        if self._found_guard:  # a dead daemon's routes into another program's link may be there
            await asyncio.to_thread(remove_leftovers)
        self._journal.begin()
        await self._firewall_sync.run_locked(self._firewall.prepare_steering)
        self._learned_names = LearnedNames(self._parts.state, self._router.judge.observed)
        self._upkeep.callback(self._learned_names.close)
        self._began = time.monotonic()
        self._listening_ports = frozenset(
            each.local[1] for each in survey_linux.open_sockets("tcp") if each.listening
        )
        self._client_udp_ports = survey_linux.client_udp_ports()
        await self._accounting.start()
        self._upkeep.callback(self._accounting.close)
        self._reconciler.start(self._upkeep)

    async def _open_device(self, survey: survey_linux.Survey) -> None:
        self._gateway = None
        await self._device.aclose()
        gateway = Gateway(
            self._router, self._parts.fast_path, self._accounting, lambda: self._notice(False)
        )
        self._device.push_async_callback(gateway.close)
        await gateway.open(survey.routes)
        await asyncio.to_thread(gateway.path.flows.note_existing_flows)
        captures = []
        for address, relay_port, sniff_port in zip(
            gateway.addresses, gateway.relay_ports, gateway.sniff_ports, strict=True
        ):
            # Link-local queries are redirected to the link's own address. The firewall shields it.
            place = "::" if ":" in address.own else address.own
            listener = await self._parts.dns_port.serve(place, 0)
            listener.take_other = gateway.take_from_port_53
            self._device.push_async_callback(listener.close)
            captures.append(
                Capture(str(address.network), address.own, relay_port, sniff_port, listener.port)
            )
        self._gateway, self._captures = gateway, tuple(captures)

    async def _match(self, repair: bool) -> list[str]:
        """Returns what was missing of the routes."""
        assert self._survey is not None
        if self._gateway is None or self._gateway.lost:
            cause = self._gateway.lost if self._gateway else "is missing"
            log.warning("the link %s %s; making it again", NAME, cause)
            await self._open_device(self._survey)
        assert self._gateway is not None
        snapshot, gateway, exits = self._router.snapshot, self._gateway, self._exits()
        settings = snapshot.config.gateway
        young = time.monotonic() - self._began < OLD_PORTS_SECONDS
        steering = Steering(
            tun=NAME,
            captures=self._captures,
            gateway=settings.enabled,
            offload=settings.offload,
            paused=snapshot.paused,
            tests_owners=bool(snapshot.rule_keys or snapshot.pins),
            listening_ports=self._listening_ports,
            client_udp_ports=self._client_udp_ports if young else frozenset(),
        )
        policy = await asyncio.to_thread(
            plan, self._planner, snapshot, self._survey, steering, exits.values(), self._journal
        )
        clients = await self._find_vpn_clients(search=True)
        policy = replace(policy, vpn_clients=clients)
        gateway.path.is_vpn_clients = self._is_vpn_clients
        self._parts.dns_port.set_guests(policy.guests.lan_networks + policy.guests.bridge_networks)
        gateway.set_offload(settings.offload)
        gateway.path.exits = exits
        # Marks need their routes first, and forwarding needs the guard first.
        missing = []
        if settings.enabled:
            missing = await asyncio.to_thread(
                routes_linux.ensure, gateway.addresses, True, self._survey.routes_by_source
            )
            before = self._firewall_sync.policy
            if not (before and before.steering and before.steering.gateway):
                missing = []  # the gateway is only now coming on, so nobody took them away
        # Noted first, since a rule that counts packets turns it on.
        sysctl_linux.remember(self._journal, sysctl_linux.ACCOUNTING)
        is_first = self._firewall_sync.policy is None
        is_bulk = is_first and len(policy.direct) > MANY_RANGES
        with self._watcher.ignoring_one_transaction() if is_bulk else contextlib.nullcontext():
            await self._firewall_sync.apply(policy, repair)
        await self._free_vpn_clients(clients - self._client_sockets)
        self._client_sockets = clients
        if is_first:
            await asyncio.to_thread(forget_uncaptured_queries)
        if not settings.enabled:
            missing = await asyncio.to_thread(routes_linux.ensure, gateway.addresses, steer=False)
        sysctl_linux.apply(self._journal, settings_for(policy, self._survey))
        gateway.self_test.run_soon()
        try:
            save_boot_policy(self._parts.state, policy)
        except Failure as error:
            log.warning("the kill switch will shut the LAN too at the next boot: %s", error)
        return missing

    async def _find_vpn_clients(self, search: bool) -> frozenset[ClientSocket]:
        nodes = self._router.snapshot.config.nodes.values()
        kinds = {link.name: link.kind or "" for link in self._survey.links} if self._survey else {}
        links = {node.link: kinds.get(node.link) for node in nodes if isinstance(node, Interface)}
        if not links:
            self._vpn_clients = VpnClients()
            return frozenset()
        return await asyncio.to_thread(self._vpn_clients.sockets, links, search)

    def _is_vpn_clients(self, packet: Packet) -> bool:
        if packet.protocol not in (IPPROTO_TCP, IPPROTO_UDP):
            return False
        transport: Transport = "tcp" if packet.protocol == IPPROTO_TCP else "udp"
        return self._vpn_clients.owns(transport, packet.ends[:2], packet.ends[2:])

    async def _free_vpn_clients(self, found: Collection[ClientSocket]) -> None:
        """Ends the NAT of datagrams that went into a link before their sender was known."""
        if ports := {each.port for each in found if each.transport == "udp"}:
            caught = [
                each
                for each in await carried()
                if each.translated
                and each.ends.protocol == IPPROTO_UDP
                and each.ends.source_port in ports
                and is_ours(each.ends.source)
            ]
            await asyncio.to_thread(end, caught)

    async def _tick(self) -> None:
        self._roaming.note_new_nodes()
        async with self._lock:
            if await self._find_vpn_clients(search=False) != self._client_sockets:
                self._notice(False)
        own = (each.link for each in self._exits().values() if not each.is_foreign)
        if await self._network_manager.exclude([NAME, *own]):
            self._system_resolver.claim_again()
        await self._keep_system_resolver()
        if self._gateway is not None:
            self._accounting.collect_soon(self._gateway.path.flows)

    async def _keep_system_resolver(self) -> None:
        if self._gateway is not None and self._firewall_sync.policy is not None:
            await self._system_resolver.keep(self._gateway, self._router.snapshot)

    def _notice(self, tampered: bool) -> None:
        self._tampered |= tampered
        self._reconciler.notice()

    async def _repair(self) -> None:
        async with self._lock:
            if self._firewall_sync.policy is None:
                return
            before, self._survey = self._survey, await asyncio.to_thread(survey_linux.survey)
            # At once, since the repair may fail and the next survey would show no change.
            if before is not None and before.attachment != self._survey.attachment:
                log.info("the default route changed")
                self._parts.network_changed()
            await self._stranded.follow()  # while the router still knows their flows
            self._roaming.follow()
            tampered, self._tampered = self._tampered, False
            missing = await self._match(repair=tampered or self._reconciler.problem is not None)
            missing += await self._parts.upstreams.repair()
        if tampered:
            missing.append("the firewall table")
        if missing:
            log.warning("restored what was changed from outside: %s", ", ".join(missing))
            self._parts.on_repaired(", ".join(missing))

    async def _tidy(self) -> None:
        if self._gateway is not None:
            for sighting in await self._gateway.path.flows.names_in_use():
                self._router.judge.observed.add(*sighting)
            await self._gateway.path.flows.forget_ended()
        self._learned_names.tidy()


def intended_server(
    captures: Iterable[Capture], asker: Endpoint, transport: Transport
) -> str | None:
    """Finds the server that a captured DNS query was meant for.

    Only for a query from this machine to another.
    """
    if not is_ours(asker[0]):
        return None
    protocol = IPPROTO_TCP if transport == "tcp" else IPPROTO_UDP
    with contextlib.suppress(OSError), contextlib.closing(Conntrack()) as conntrack:
        for capture in captures:
            if (":" in capture.address) == (":" in asker[0]):
                tracked = conntrack.get(Ends(protocol, capture.address, capture.dns_port, *asker))
                if tracked is not None and not is_ours(tracked.ends.destination):
                    return tracked.ends.destination
    return None


def plan(
    planner: Planner,
    snapshot: Snapshot,
    survey: Survey,
    steering: Steering,
    exits: Collection[Exit],
    journal: Journal,
) -> Policy:
    """Turns the snapshot and the machine's state into the firewall policy."""
    on_link = tuple(network for link in survey.links for network in link.networks)
    guests = _guests(snapshot.config, survey, journal)
    return planner.policy(snapshot, on_link, steering, guests, exits)


def settings_for(policy: Policy, survey: Survey) -> dict[str, str]:
    wanted = {sysctl_linux.ACCOUNTING: "1"}
    wanted |= sysctl_linux.loose_sources([each.link for each in policy.exits if each.is_foreign])
    guests, steering = policy.guests, policy.steering
    if guests.lan and steering and steering.gateway:
        links = [link.name for link in survey.links if link.name != "lo"]
        links += [steering.tun, *(each.link for each in policy.exits)]
        one_armed = [link for link in guests.lan if link in guests.uplinks]
        ipv6 = any(":" in network for network in guests.lan_networks)
        wanted |= sysctl_linux.forwarding(links, one_armed, ipv6)
    return wanted


def _guests(config: Config, survey: Survey, journal: Journal) -> Guests:
    lan, containers = config.gateway.lan, config.gateway.containers
    bridges = [
        link
        for link in survey.links
        if containers and link.kind == "bridge" and link.name not in survey.uplinks
    ]
    return Guests(
        lan=lan,
        bridges=containers,
        uplinks=tuple(filter(is_link_name, survey.uplinks)),
        lan_networks=tuple(n for link in survey.links if link.name in lan for n in link.networks),
        bridge_networks=tuple(network for link in bridges for network in link.networks),
        sealed=sysctl_linux.unforwarded_versions(journal) if lan else (),
        router_networks=tuple(
            network
            for link in survey.links
            if link.name in lan and link.name in survey.uplinks
            for network in link.networks
            if _is_routers(ip_network(network), survey.routers)
        ),
    )


def _is_routers(network: Network, routers: Iterable[str]) -> bool:
    """An IPv6 router is known by its link-local address, but only it can give a public prefix."""
    if network.version == 6 and not is_private_address(str(network.network_address)):
        return True
    return any(ip_address(router) in network for router in routers)
