"""What the engines' config writers share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from turnout.core.addresses import as_address
from turnout.nodes.model import ChildNode, FramedNode, Node
from turnout.nodes.wireguard import WireGuard

Json = dict[str, Any]

LOOPBACK: Final = "127.0.0.1"
IDLE_SECONDS: Final = 7 * 24 * 3600  # keep-alives and the daemon, not this timer, end dead flows
HOP_SECONDS: Final = 30  # Hysteria's own default


@dataclass(frozen=True, slots=True)
class ChildUser:
    """A SOCKS login on the child, and the node that it leads to."""

    name: str = field(repr=False)
    password: str = field(repr=False)
    node: ChildNode
    address: str
    link: str = ""  # the one to bind to, where sockets have no marks


def sample_config(
    write: Callable[[Sequence[ChildUser], int, int | None], Json], node: Node
) -> Json:
    """A child's config with every setting that carrying the node can bring."""
    assert isinstance(node, ChildNode)
    return write([ChildUser("user", "password", node, LOOPBACK, "link")], 1, 1)


def server_name(node: FramedNode) -> str:
    if node.security and node.security.server_name:
        return node.security.server_name
    header = "" if node.framing.kind == "kcp" else node.framing.host.partition(",")[0].strip()
    return as_address(header) or header.partition(":")[0] or node.host


def host_header(node: FramedNode) -> str:
    name = server_name(node)
    return node.framing.host or (f"[{name}]" if ":" in name else name)


def own_prefixes(node: WireGuard) -> list[str]:
    return [f"{each}/{128 if ':' in each else 32}" for each in node.addresses]


def duration(seconds: float) -> str:
    """As the engines read one, which is never with an exponent."""
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"
