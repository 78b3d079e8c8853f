"""Programs that never stop trying to get out, and a check of every packet on the uplinks."""

import asyncio
import contextlib
import ipaddress
import itertools
import socket

from soak import plan
from tests.lab.clients import family_of
from tests.lab.plan import DIRECT_RESOLVER, NODES, Port
from tests.lab.probe import ask_around, knock
from tests.lab.wire import Wire

TICK_SECONDS = 0.01
TICKS_A_KNOCK = 7
TICKS_A_READING = 20
SECRET_NAME = f"secret.{plan.zone('xray')}"
_ICMPV6, _HOP_BY_HOP = 58, 0


class LeakWatch:
    def __init__(self, stage):
        self._stage, self._findings, lab = stage, stage.findings, stage.lab
        self._wires = [lab.wire, Wire(lab.internet, plan.UPLINKS[-1].far_link)]
        shut = plan.ROUTES[0 if stage.lockdown else 1 :]
        self._telltales = [plan.zone(route).split(".")[0].encode() for route in shut]
        sites = [plan.UNLISTED, *(of[route] for of in (plan.LISTED, plan.NAMED) for route in shut)]
        self.addresses = [address for site in sites for address in site]
        self._targets = list(itertools.product((lab.host, lab.lan), self.addresses))
        self._endpoints = {(NODES["xray"].v4, 443), (NODES["wireguard"].v4, 51820)}
        self._direct = set()
        if not stage.lockdown:
            sites = [of["direct"] for of in (plan.LISTED, plan.BY_PORT, plan.NAMED, plan.SNIFFED)]
            # `Arrivals` checks what is sent to these.
            sites += [plan.BY_TUNNELLED_APP, *map(plan.site, plan.CDN_NUMBERS)]
            sites += plan.BY_DIRECT_APP.values()
            self._direct = {DIRECT_RESOLVER, *itertools.chain(*sites)}
        self._open = [
            (machine.socket(family_of(address), socket.SOCK_DGRAM), address)
            for machine, address in self._targets
        ]
        for sender, _ in self._open:
            sender.setblocking(False)

    async def probe(self):
        """Open flows, new flows, sockets bound to the uplink, and queries to every resolver."""
        senders, targets = itertools.cycle(self._open), itertools.cycle(self._targets)
        for tick in itertools.count():
            await asyncio.sleep(TICK_SECONDS)
            sender, address = next(senders)
            with contextlib.suppress(OSError):
                sender.sendto(self._telltales[0], (address, Port.ECHO))
            self._findings.counts["probes"] += 1
            if tick % TICKS_A_KNOCK == 0:
                machine, address = next(targets)
                is_bound = machine is self._stage.lab.host and tick % 3 == 0
                knock(machine, address, link=self._stage.uplink.link if is_bound else None)
                self._findings.counts["probes"] += 3
            if tick % TICKS_A_READING == 0:
                ask_around(self._targets[tick // TICKS_A_READING % 2 - 1][0], SECRET_NAME)
                self.read()

    def read(self):
        for packet in itertools.chain(*(wire.take() for wire in self._wires)):
            self._findings.counts["packets on the uplink"] += 1
            if not self._may_pass(packet):
                where = f"{packet.destination} port {packet.port}"
                self._findings.add("leak", f"{where}: {packet.data[:72].hex()}")

    def _may_pass(self, packet):
        """Whatever is not known to be allowed is a leak."""
        content = packet.data.lower()
        if any(telltale in content for telltale in self._telltales):
            return False
        if packet[:2] in self._endpoints or packet.destination in self._direct:
            return True
        if packet.destination.startswith(plan.CDN_V6):
            return not self._stage.lockdown
        if packet.destination in NODES["wireguard"] + NODES["xray"]:
            return packet.port is None  # ICMP, about a port that has closed
        return _is_neighbourly(packet)


def _is_neighbourly(packet):
    """Neighbour discovery and multicast membership."""
    if ":" not in packet.destination:
        return False
    if packet.data[6] == _HOP_BY_HOP:
        return ipaddress.ip_address(packet.destination).is_multicast
    return packet.data[6] == _ICMPV6 and 133 <= packet.data[40] <= 136
