"""What speaks WireGuard on a link: the kernel module or wireguard-go."""

from typing import NamedTuple, Protocol

from turnout.nodes.wireguard import Peer, WireGuard


class Traffic(NamedTuple):
    """A peer's bytes, handshakes included. Only authentic ones count as received."""

    sent: int = 0
    received: int = 0


class Device(Protocol):
    """Every failure is a `Failure`."""

    async def start(self, node: WireGuard, mark: int) -> None:
        """Sets the key, the port and the mark of the encrypted packets."""

    async def reset_peer(self, peer: Peer, address: str | None) -> None:
        """Adds the peer afresh, with no session. With a keepalive, it shakes hands at once."""

    async def set_keepalive(self, peer: Peer) -> None: ...

    async def traffic(self) -> dict[str, Traffic]:
        """By public key."""

    async def ended(self) -> str:
        """Waits until it stops by itself or freezes, and says why."""

    async def stop(self) -> None:
        """Ends its sessions and frees its port. It can be started again."""
