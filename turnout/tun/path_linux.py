"""Hands judged flows back to the kernel: by mark, by redirection or by rewriting."""

import asyncio
import contextlib
import errno
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from ipaddress import ip_address, ip_network

from turnout.core import marks
from turnout.core.addresses import Endpoint, family_of
from turnout.core.neighbour_table import neighbour_table
from turnout.core.protocols import DatagramHandler, DatagramLink, Exit, Refusal, Refused
from turnout.core.verdict import DIRECT
from turnout.ext.packets import Packet
from turnout.ext.translation import Translation
from turnout.firewall import sysctl_linux
from turnout.firewall.conntrack_linux import Conntrack, Ends
from turnout.firewall.origin_linux import Origins
from turnout.router import local
from turnout.router.flow import Flow
from turnout.router.local import is_ours
from turnout.router.router import Router
from turnout.router.shares import Shortages, fits, shortage
from turnout.tun import crafting, path
from turnout.tun.closed_sockets_linux import ClosedSockets
from turnout.tun.conntrack_accounting_linux import ConntrackAccounting
from turnout.tun.kernel_flows_linux import KernelFlows, digest_carried
from turnout.tun.path import open_session
from turnout.tun.pump_linux import Shortcut, UdpFastPath
from turnout.upstream.direct import PlainLink
from turnout.upstream.socks import SocksLink, encode_datagram

TOTAL_CHECK_SECONDS = 1.0
COUNT_SECONDS = 10.0  # counting by host reads the whole table

_SO_BINDTOIFINDEX = 62

_PING = (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6)
# Tailscale drops these sources on every link but its own, so no reply could leave the TUN.
_MESH_NETWORK = ip_network("100.64.0.0/10")


class ConntrackQuota:
    """Keeps one host's handed-off flows from filling the kernel's connection table."""

    def __init__(self, shortages: Shortages) -> None:
        self._shortages = shortages
        self._barred: dict[str, str] = {}  # by MAC or else address, with the reason

    def check(self, source: str) -> None:
        if self._barred and (why := self._barred.get(neighbour_table.mac_of(source) or source)):
            raise Refused(Refusal.OVERLOADED, why)

    async def watch(self) -> None:
        while True:
            has_counted = False
            with contextlib.suppress(OSError):  # the next round is still in time
                has_counted = await self.look()
            await asyncio.sleep(COUNT_SECONDS if has_counted else TOTAL_CHECK_SECONDS)

    async def look(self) -> bool:
        """Whether the table is over half full, which is when hosts are counted."""
        total = int(sysctl_linux.read("netfilter/nf_conntrack_count") or 0)
        limit = int(sysctl_linux.read("netfilter/nf_conntrack_max") or 0)
        if not limit or total * 2 <= limit:
            self._barred = {}
            return False
        held = await digest_carried(lambda flows: Counter(each.ends.source for each in flows))
        hosts = {source: neighbour_table.mac_of(source) or source for source in held}
        by_host = Counter[str]()
        for source, count in held.items():
            by_host[hosts[source]] += count
        self._barred = {
            host: shortage(source, "conntrack entries", total, limit)
            for source, host in hosts.items()
            if not fits(source, by_host[host], total, limit) and not is_ours(source)
        }
        for why in self._barred.values():
            self._shortages.report(why)
        return True


class RawSender:
    """Puts whole packets back into the kernel, with the mark that says where they go."""

    def __init__(self) -> None:
        self._sockets: dict[tuple[socket.AddressFamily, int, bool], socket.socket] = {}
        self._socket(socket.AF_INET, marks.REPLY)  # fails now, not later, without CAP_NET_RAW

    def send(self, packet: bytes, destination: str, mark: int, link: int = 0) -> bool:
        """False if there is no route. Any other loss is left to the sender, as on any link.

        With the index of a `link`, the packet leaves by that one.
        """
        try:
            raw = self._socket(family_of(destination), mark, is_bound=bool(link))
            if link:
                raw.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, link)
            try:
                raw.sendto(packet, (destination, 0))
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
                for piece in crafting.split(packet):
                    raw.sendto(piece, (destination, 0))
        except OSError as error:
            return error.errno not in (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL)
        return True

    def reply(self, packet: bytes, client: str) -> None:
        self.send(packet, client, marks.REPLY)

    def reply_descriptor(self, family: socket.AddressFamily) -> int:
        return self._socket(family, marks.REPLY).fileno()

    def close(self) -> None:
        for raw in self._sockets.values():
            raw.close()

    def _socket(
        self, family: socket.AddressFamily, mark: int, is_bound: bool = False
    ) -> socket.socket:
        raw = self._sockets.get((family, mark, is_bound))
        if raw is None:
            with contextlib.ExitStack() as on_failure:
                raw = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)
                on_failure.enter_context(raw)
                raw.setblocking(False)
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
                on_failure.pop_all()
            self._sockets[family, mark, is_bound] = raw
        return raw


class LinuxPath:
    def __init__(
        self,
        router: Router,
        translation: Translation,
        own: Sequence[str],
        accounting: ConntrackAccounting,
    ) -> None:
        self.offload = True
        self.exits: Mapping[str, Exit] = {}
        self.is_vpn_clients: Callable[[Packet], bool] = lambda _packet: False
        self.udp_fast_path: UdpFastPath | None = None
        self.closed_sockets = ClosedSockets(lambda tracked: accounting.finish(tracked, self.flows))
        self.flows: KernelFlows = KernelFlows(router, self.closed_sockets)
        self.quota = ConntrackQuota(router.table.shortages)
        self._router, self._translation, self._own = router, translation, own
        self._wire = RawSender()
        self._conntrack = Conntrack()
        self._origins = Origins()

    def offloads_tcp(self, flow: Flow) -> bool:
        return self.offload or (flow.route == DIRECT and ip_address(flow.host) in _MESH_NETWORK)

    def can_carry(self, flow: Flow) -> bool:
        if flow.has_stand_in:
            return False
        return flow.route == DIRECT or self._router.judge.node_for(flow) in self.exits

    def hand_off(self, flow: Flow, packets: Sequence[Packet]) -> bool:
        mark = None if flow.has_stand_in else self._mark_for(flow)
        if mark is None:
            return False
        if not packets:
            return True
        self.check(flow)
        first = packets[0]
        was_tracked = first.protocol != socket.IPPROTO_TCP or not self.offload
        if was_tracked and (mark != marks.DIRECT or self.is_guest(first.source)):
            # NAT is chosen when a connection is first tracked, which was on its way to the TUN.
            tracked = self._conntrack.get(ends := _ends_of(first))
            if tracked is not None and tracked.mark != mark:
                self._conntrack.delete(ends)
        if mark == marks.DIRECT and self.offload and self.is_guest(first.source):
            # The rules have just changed. Sent from here, it would skip the forward chain, so the
            # client's next packet is left to the queue.
            return True
        if self._router.judge.needs_hello(flow):
            mark = marks.UNCHECKED
        for packet in packets:
            if not self._wire.send(packet.data, packet.destination, mark):
                raise Refused(Refusal.NETWORK_UNREACHABLE, "there is no route to it")
        self.flows.note(flow)
        self.closed_sockets.watch_older(flow)  # its socket may have been reported meanwhile
        return True

    def check(self, flow: Flow) -> None:
        """Refuses a judged flow that the kernel must not carry."""
        if flow.route == DIRECT and flow.client[0] in self._own:
            raise Refused(Refusal.NETWORK_UNREACHABLE, "this machine has no route to it")
        if self.flows.was_proxied(flow):
            raise Refused(Refusal.BLOCKED, "it was proxied before a restart, and has no name now")
        self.quota.check(flow.client[0])

    def watch_socket(self, flow: Flow) -> bool:
        if flow.route == DIRECT and flow.owner and not flow.was_queued:
            # Out of the TUN, a datagram no longer shows whether its socket is still open.
            self.closed_sockets.revoke(flow)
            self._router.table.note(flow, "a datagram was dropped, since its socket was in doubt")
            return False
        self.closed_sockets.watch_older(flow)
        return True

    def shorten(self, flow: Flow, link: DatagramLink) -> Shortcut | None:
        fast_path = self.udp_fast_path
        if fast_path is None or (":" in flow.host and "." in flow.host):
            return None  # a mapped address's replies would come as IPv4
        outlet = None
        if isinstance(link, SocksLink):
            outlet = self._lend_relay(fast_path, flow, link)
        elif isinstance(link, PlainLink) and flow.route == DIRECT and not self.offload:
            outlet = self._lend_plain(fast_path, flow, link)
        return None if outlet is None else fast_path.open(outlet, (flow.host, flow.port))

    def _lend_relay(self, fast_path: UdpFastPath, flow: Flow, link: SocksLink) -> int | None:
        try:
            raw = self._wire.reply_descriptor(family_of(flow.client[0]))
        except OSError:
            return None
        largest = link.max_datagram - len(encode_datagram(b"", flow.host, flow.port))

        def borrow(descriptor: int, on_datagram: DatagramHandler) -> bool:
            return fast_path.borrow(descriptor, flow.client, on_datagram, raw, largest)

        return link.lend(borrow, fast_path.give_back)

    def _lend_plain(self, fast_path: UdpFastPath, flow: Flow, link: PlainLink) -> int | None:
        # A big IPv6 reply must be split for a guest's link, and only `reply` does that.
        if ":" in flow.host and self.is_guest(flow.client[0]):
            return None
        if ip_address(flow.host) in _MESH_NETWORK:
            return None

        def borrow(descriptor: int, on_datagram: DatagramHandler) -> bool:
            return fast_path.borrow(descriptor, flow.client, on_datagram)

        return link.lend(borrow, fast_path.give_back)

    def adopt(self, flow: Flow, packet: Packet) -> bool:
        if not self.may_adopt(flow, packet):
            return False
        return self.offload or self._wire.send(packet.data, packet.destination, marks.DIRECT)

    def may_adopt(self, flow: Flow, packet: Packet) -> bool:
        if flow.route != DIRECT or flow.has_stand_in or packet.source in self._own:
            return False
        tracked = self._conntrack.get(_ends_of(packet))
        if tracked is not None and tracked.mark == marks.ASK:
            return False
        # With no name to go by, it may be the remains of a flow whose sniffed name was tunnelled.
        return not self.flows.needed_sniffing(flow) or self.flows.is_inherited(flow)

    def send(self, packet: Packet, mark: int, link: int = 0) -> None:
        self._wire.send(packet.data, packet.destination, mark, link)

    def revoke(self, packet: Packet) -> None:
        """Makes the next packet of the same flow a first packet again."""
        if tracked := self._conntrack.get(_ends_of(packet)):
            self._conntrack.revoke(tracked)

    def expect(self, syn: Packet) -> object:
        if self.offload:
            return syn.ends
        return open_session(self._translation, syn, self._router.table.shortages)

    def release(self, syn: Packet) -> None:
        if self.offload:
            self._wire.send(syn.data, syn.destination, marks.RELAY)
        elif rewritten := self._translation.rewrite(syn.data):
            # By loopback, which a default-deny firewall lets in. The rest is then `established`.
            self._wire.reply(rewritten, self._own[":" in syn.source])

    def release_for_sniffing(self, syn: Packet) -> None:
        self._wire.send(syn.data, syn.destination, marks.SNIFF)

    def origin(self, connection: socket.socket, peer: Endpoint) -> path.Ends | None:
        return self._origins.find(peer, connection.getsockname()[:2])

    def identify(self, connection: socket.socket, peer: Endpoint) -> object:
        return self.origin(connection, peer) if self.offload else peer[1]

    def give_up(self, identity: object) -> None:
        if isinstance(identity, int):
            self._translation.close(identity)

    def reply(self, packet: bytes, client: str) -> None:
        self._wire.reply(packet, client)

    def is_guest(self, address: str) -> bool:
        return not local.is_ours(address)

    def close(self) -> None:
        self.closed_sockets.close()
        self._wire.close()
        self._conntrack.close()
        self._origins.close()

    def _mark_for(self, flow: Flow) -> int | None:
        node = self._router.judge.choose_member(flow)
        if node == DIRECT:
            return marks.DIRECT
        if node not in self.exits:
            return None
        self._router.dialer(node).check(flow.host, flow.transport)
        return self.exits[node].mark


def _ends_of(packet: Packet) -> Ends:
    ends = Ends(packet.protocol, *packet.ends)
    if packet.protocol in _PING:
        return ends._replace(source_port=int.from_bytes(packet.payload[4:6]))
    return ends
