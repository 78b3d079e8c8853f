"""Lists the LAN's devices: those that the kernel has met, that sent traffic, or that are named."""

import asyncio
import contextlib
import socket
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from turnout.config.devices import device_rule
from turnout.config.model import Config
from turnout.control.messages import DeviceInfo, DeviceList, NodeStatus, Schedule, Status
from turnout.core.conditions import parse_source
from turnout.core.facts import UNKNOWN
from turnout.core.neighbour_table import NeighbourTable
from turnout.core.rules import DeviceIs
from turnout.monitoring.device_names import AnnouncedNames, leased_names
from turnout.monitoring.device_routes import DeviceRoute, route_of
from turnout.monitoring.device_vendors import is_random, vendor_of
from turnout.monitoring.usage_meter import UsageMeter
from turnout.router.devices import LOCAL, Devices
from turnout.router.flow import Flow
from turnout.router.router import Router

PRESENT_SECONDS = 300.0
MAX_UNNAMED = 512
MAX_ADDRESSES = 32

_UNCOVERED = DeviceRoute(
    "uncovered", "Not covered", "Only what it sends to Turnout's proxy follows the rules."
)


class _Host(NamedTuple):
    idle: float
    address: str  # IPv4 if it has one
    link: str


class DeviceLister:
    def __init__(
        self,
        router: Router,
        table: NeighbourTable,
        devices: Devices,
        usage: UsageMeter,
        open_flows: Callable[[], Awaitable[list[Flow]]],
        status: Callable[[], Status],
    ) -> None:
        self._router, self._table, self._devices = router, table, devices
        self._usage, self._open_flows, self._status = usage, open_flows, status
        self._announced = AnnouncedNames()

    async def listing(self) -> DeviceList:
        sources = Counter(flow.client[0] for flow in await self._open_flows())
        totals, flows = await self._usage.device_rows(), Counter[str]()
        for source, count in sources.items():
            flows[self._devices.key_of(source)] += count
        config, routers = self._router.snapshot.config, _routers()
        met = self._hosts(routers)
        on_lan = {mac: each for mac, each in met.items() if each.link in config.gateway.lan}
        keys = [*dict.fromkeys([*flows, *on_lan, *totals])]
        groups = self._grouped(config, [key for key in keys if key != LOCAL])
        unnamed = [each[0] for id, each in groups.items() if id not in config.devices]
        macs = [key for each in groups.values() for key in each if _is_mac(key)]
        leases, vendors = await asyncio.to_thread(
            lambda: (leased_names(), {mac: vendor_of(mac) for mac in macs})
        )
        silent = {
            key: (host.address, routers.get(host.link))
            for key in unnamed
            if (host := on_lan.get(key)) and key not in leases
        }
        names = await self._announced.names(silent) | leases
        nodes, found = {node.name: node for node in self._status().nodes}, []
        for id, own in groups.items():
            heard = min(filter(None, map(met.get, own)), default=None)
            info = self._describe(config, id, own, nodes, heard.link if heard else None)
            info.vendor = vendors.get(info.mac or "")
            info.name = id if info.is_named else names.get(id) or next(iter(info.addresses), id)
            info.open_flows = sum(flows[key] for key in own)
            info.is_present = bool(info.open_flows or (heard and heard.idle < PRESENT_SECONDS))
            for row in filter(None, map(totals.get, own)):
                info.bytes += row.bytes
                info.direct_bytes += row.direct
                info.tunnel_bytes += row.tunnelled
            if config.history and not (info.bytes or info.open_flows) and info.state != "blocked":
                info.detail += " None of its traffic has passed through Turnout yet."
            _add_choices(info, config)
            found.append(info)
        found.sort(
            key=lambda each: (not each.is_named, not each.is_present, each.name.casefold(), each.id)
        )
        return DeviceList(revision=config.revision, devices=found, notes=_notes(config))

    def _hosts(self, routers: Mapping[str, str]) -> dict[str, _Host]:
        """The neighbours by MAC, without the routers."""
        links, neighbours = dict(socket.if_nameindex()), self._table.current()
        uplink_macs = {each.mac for each in neighbours if each.address in routers.values()}
        hosts: dict[str, _Host] = {}
        for each in sorted(neighbours, key=lambda each: (":" in each.address, each.idle)):
            if each.mac not in uplink_macs and each.link in links:
                host = hosts.get(each.mac) or _Host(each.idle, each.address, links[each.link])
                hosts[each.mac] = host._replace(idle=min(host.idle, each.idle))
        return hosts

    def _grouped(self, config: Config, keys: Sequence[str]) -> dict[str, list[str]]:
        """The keys of each device, by its id. Early bytes may be kept under a bare address."""
        groups = {name: [*filter(_is_mac, ids)] for name, ids in config.devices.items()}
        for key in keys:
            owner = key if _is_mac(key) else self._table.mac_of(key) or key
            id = self._devices.name_of(owner) or owner
            if id in groups or len(groups) < len(config.devices) + MAX_UNNAMED:
                groups[id] = [*dict.fromkeys([*groups.get(id, ()), owner, key])]
        return groups

    def _describe(
        self,
        config: Config,
        id: str,
        keys: Collection[str],
        nodes: Mapping[str, NodeStatus],
        link: str | None,
    ) -> DeviceInfo:
        ids = config.devices.get(id, (id,))
        addresses = [
            *dict.fromkeys(a for key in (*keys, *ids) for a in self._devices.addresses_of(key))
        ]
        addresses = addresses[:MAX_ADDRESSES]
        mac = next(filter(_is_mac, keys), None)
        sources = addresses or [each.partition("/")[0] for each in ids if not _is_mac(each)]
        snapshot = self._router.snapshot
        way = route_of(snapshot, nodes, sources, mac or (UNKNOWN if keys else None))
        if not _is_covered(config, link):
            way = _UNCOVERED
        return DeviceInfo(
            id=id,
            name=id,
            is_named=id in config.devices,
            ids=list(ids),
            mac=mac,
            vendor=None,
            is_random_mac=bool(mac and is_random(mac)),
            addresses=addresses,
            is_present=False,
            state=way.state,
            route=way.label,
            detail=way.detail,
        )


def _is_covered(config: Config, link: str | None) -> bool:
    """`link` is None for a device that is away, or behind another router."""
    gateway = config.gateway
    if link is None:
        return gateway.enabled and bool(gateway.lan)
    is_container = gateway.containers and Path("/sys/class/net", link, "bridge").exists()
    return gateway.enabled and (link in gateway.lan or is_container)


def _add_choices(info: DeviceInfo, config: Config) -> None:
    profile = config.active
    spellings = {DeviceIs(info.id), *map(parse_source, info.ids)}
    for at, rule in reversed([*enumerate(profile.rules)]):
        if (own := device_rule(rule)) is None or own.source not in spellings:
            continue
        if own.kind == "route":
            info.via = rule.action_in(profile.mode)
        elif own.kind == "block":
            info.blocked, info.blocked_until = True, profile.ends.get(at)
        else:
            info.schedule = Schedule(own.hours, own.days)


def _notes(config: Config) -> list[str]:
    notes = []
    if not (config.gateway.enabled and config.gateway.lan):
        notes.append(
            "This machine is not the gateway of a LAN. To route other devices, run"
            " `turnout gateway on --lan LINK` with the link that they are on."
        )
    if not config.active.enabled:
        notes.append("All rules are switched off, so no device's route, block or schedule applies.")
    if not config.history:
        notes.append("The usage history is off, so traffic is not counted.")
    return notes


def _is_mac(key: str) -> bool:
    return len(key) == 17 and key[2::3] == ":::::"


def _routers() -> dict[str, str]:
    """The IPv4 default gateway of each link that has one."""
    found = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/route").read_text().splitlines()[1:]:
            link, destination, gateway, *_ = line.split()
            if not int(destination, 16) and int(gateway, 16):
                found[link] = socket.inet_ntoa(int(gateway, 16).to_bytes(4, sys.byteorder))
    return found
