"""Dials through a link that another program keeps up, and follows that link's state."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

from turnout.core.addresses import as_address, family_of
from turnout.core.errors import Failure
from turnout.core.facts import Transport
from turnout.core.protocols import DatagramHandler, DatagramLink, Exit, Refusal, Refused, Stream
from turnout.core.tasks import readable
from turnout.nodes.interface import Interface
from turnout.upstream.direct import open_plain_link
from turnout.upstream.health import Health
from turnout.upstream.interface.routes_linux import LinkState, follow
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.sockets import CheckedLink, connect_tcp
from turnout.upstream.wireguard.routes_linux import Slot

SETTLE_SECONDS: Final = 0.02  # changes come in bursts
RETRY_SECONDS: Final = 1.0

# Links; then the addresses, routes and rules of IPv4 and of IPv6.
_GROUPS = sum(1 << (group - 1) for group in (1, 5, 7, 8, 9, 11, 19))

log = logging.getLogger(__name__)


class ForeignLink:
    """Another program's link. With no `slot`, only sockets that are bound to it can use it."""

    def __init__(self, name: str, slot: Slot | None, on_exit_changed: Callable[[], None]) -> None:
        self.name, self._slot, self._on_exit_changed = name, slot, on_exit_changed
        self.state = LinkState(f"the link {name} has not been looked at yet")

    @property
    def exit(self) -> Exit | None:
        if self._slot is None:
            return None
        return Exit(self.name, self._slot.mark, self.state.mtu, is_foreign=True)

    async def look(self) -> None:
        """Brings `state` and the routing table up to date. Raises `Failure`."""
        before = self.exit
        self.state = await asyncio.to_thread(follow, self.name, self._slot)
        if self.exit != before:
            self._on_exit_changed()

    async def close(self) -> None:
        try:
            if self._slot:
                await asyncio.to_thread(self._slot.release)
        except Failure as error:
            log.error("%s: %s; `turnout down` removes what is left", self.name, error)


class LinkHealth(Health):
    """Sends nothing: the node is up while its link is up and has an address."""

    def __init__(self, name: str, link: ForeignLink) -> None:
        super().__init__(name, link.name)
        self._link = link

    async def _watch(self) -> None:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as events:
            events.bind((0, _GROUPS))
            events.setblocking(False)
            while True:
                with suppress(OSError):  # drained, or overrun
                    while events.recv(1):
                        pass
                try:
                    await self._link.look()
                except Failure as error:
                    self._record(str(error))
                    await asyncio.sleep(RETRY_SECONDS)
                else:
                    self._record(self._link.state.problem)
                    await readable(events.fileno())
                    await asyncio.sleep(SETTLE_SECONDS)


class InterfaceDialer(NodeDialer[Interface]):
    """Its sockets are bound to the link, so they fail when there is none."""

    takes_names = False

    def __init__(self, name: str, node: Interface, link: ForeignLink) -> None:
        super().__init__(name, node, LinkHealth(name, link), link.exit.mark if link.exit else None)
        self.link, self.dns_servers = link, node.dns_servers

    @property
    def ipv6(self) -> bool:  # type: ignore[override]
        return socket.AF_INET6 in self.link.state.families

    def check(self, host: str, transport: Transport) -> None:
        super().check(host, transport)
        if not self._carries(host):
            version = 6 if ":" in host else 4
            message = f"node {self.name} has no IPv{version}: {self.link.name} has no such address"
            raise Refused(Refusal.UNSUPPORTED, message)

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        await self._require_up()
        usable = list(filter(self._carries, hosts))
        if hosts and not usable:
            self.check(hosts[0], "tcp")
        sock, _ = await connect_tcp(usable, port, self._mark, device=self.link.name)
        return Stream(sock)

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        await self._require_up()
        plain = open_plain_link(on_datagram, self._mark, self.link.name)
        index = self.link.state.number

        def check(host: str) -> None:
            if self.link.state.number != index:  # bound to a link that is gone
                plain.close()
            self.check(host, "udp")

        return CheckedLink(plain, check)

    def _carries(self, host: str) -> bool:
        """A name's addresses are checked once they are known."""
        address = as_address(host)
        return address is None or family_of(address) in self.link.state.families
