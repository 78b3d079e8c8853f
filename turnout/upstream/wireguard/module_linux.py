"""The kernel's WireGuard, set up over generic netlink."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Any, Final

from turnout.core.errors import Failure
from turnout.nodes.wireguard import Peer, WireGuard
from turnout.upstream.wireguard.device import Traffic

NETWORKS_PER_MESSAGE: Final = 200  # a netlink attribute holds less than 64 KiB

_NETLINK_GENERIC, _CONTROLLER, _REQUEST, _GET_FAMILY, _FAMILY_NAME = 16, 0x10, 1, 3, 2


def has_module() -> bool:
    """Asking for the family loads the module. pyroute2 would log its absence as an error."""
    name = b"wireguard\0"
    body = struct.pack("BBxxHH12s", _GET_FAMILY, 1, 4 + len(name), _FAMILY_NAME, name)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_GENERIC) as netlink:
            netlink.send(struct.pack("IHHII", 16 + len(body), _CONTROLLER, _REQUEST, 0, 0) + body)
            return bool(struct.unpack_from("4xH", netlink.recv(4096))[0] == _CONTROLLER)
    except OSError:
        return False


class KernelDevice:
    def __init__(self, link: str) -> None:
        self._link = link
        self._peers: tuple[Peer, ...] = ()

    async def start(self, node: WireGuard, mark: int) -> None:
        self._peers = node.peers
        settings = {"private_key": node.private_key, "listen_port": node.listen_port}
        await asyncio.to_thread(self._set, settings | {"fwmark": mark})

    async def reset_peer(self, peer: Peer, address: str | None) -> None:
        steps: list[dict[str, Any]] = [{"remove": True}]
        networks = list(map(str, peer.allowed))
        for start in range(0, len(networks), NETWORKS_PER_MESSAGE):
            steps.append({"allowed_ips": networks[start : start + NETWORKS_PER_MESSAGE]})
        last: dict[str, Any] = {"persistent_keepalive": peer.keepalive}
        if peer.preshared_key:
            last["preshared_key"] = peer.preshared_key
        if address:
            last |= {"endpoint_addr": address, "endpoint_port": peer.port}
        await self._set_peer(peer, *steps, last)

    async def set_keepalive(self, peer: Peer) -> None:
        await self._set_peer(peer, {"persistent_keepalive": peer.keepalive})

    async def traffic(self) -> dict[str, Traffic]:
        return await asyncio.to_thread(self._read_traffic)

    async def ended(self) -> str:
        never: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        return await never

    async def stop(self) -> None:
        peers, self._peers = self._peers, ()
        if peers:
            removals = ({"peer": {"public_key": p.public_key, "remove": True}} for p in peers)
            with contextlib.suppress(Failure):  # the link may be gone
                await asyncio.to_thread(self._set, *removals, {"listen_port": 0})

    async def _set_peer(self, peer: Peer, *steps: dict[str, Any]) -> None:
        changes = ({"peer": {"public_key": peer.public_key, **step}} for step in steps)
        await asyncio.to_thread(self._set, *changes)

    def _set(self, *changes: dict[str, Any]) -> None:
        with _wireguard() as wireguard:
            for change in changes:
                wireguard.set(self._link, **change)

    def _read_traffic(self) -> dict[str, Traffic]:
        with _wireguard() as wireguard:
            messages = list(wireguard.info(self._link))
        return {
            peer.get_attr("WGPEER_A_PUBLIC_KEY").decode(): Traffic(
                peer.get_attr("WGPEER_A_TX_BYTES"), peer.get_attr("WGPEER_A_RX_BYTES")
            )
            for message in messages
            for peer in message.get_attr("WGDEVICE_A_PEERS") or ()
            # A peer with many networks goes on in further messages, without its counters.
            if peer.get_attr("WGPEER_A_TX_BYTES") is not None
        }


@contextlib.contextmanager
def _wireguard() -> Iterator[Any]:
    from pyroute2.netlink.exceptions import NetlinkError
    from pyroute2.netlink.generic.wireguard import WireGuard as Socket

    try:
        with Socket() as wireguard:
            yield wireguard
    except (NetlinkError, OSError) as error:
        raise Failure(f"the kernel's WireGuard refused a request: {error.args[-1]}") from None
