"""The live table's chains that queue a packet for the daemon. No refill changes them."""

import struct
from socket import AF_INET
from typing import NamedTuple

from turnout.core.errors import Failure
from turnout.firewall import nft_elements
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.netlink import CREATE, NESTED, REQUEST, attribute, netfilter_socket
from turnout.firewall.nft_text import OWNED
from turnout.firewall.policy import LIVE_TABLE


class QueueChain(NamedTuple):
    chain: str
    number: int


HELLOS = QueueChain("queue_hello", 7420)
FIRST_PACKETS = QueueChain("queue_first_packet", 7421)

_QUEUES = HELLOS, FIRST_PACKETS
_NEW_RULE, _INET = 10 << 8 | 6, 1
_TABLE, _CHAIN, _EXPRESSIONS = 1, 2, 4
_ELEMENT, _NAME, _DATA = 1, 1, 2
_TARGET_NAME, _TARGET_REVISION, _TARGET_INFO = 1, 2, 3
_CONFIGURE_QUEUE, _GET_EXTENSION, _ACKNOWLEDGE, _ERROR = 3 << 8 | 2, 11 << 8, 4, 2
_BIND_FAMILY = attribute(1, bytes([3, 0, 0, 0]))  # a command that the kernel accepts and ignores
_NFQUEUE_TARGET = attribute(1, b"NFQUEUE\0") + attribute(2, bytes(4)) + attribute(3, b"\0\0\0\1")


def add_queue_chains(nft: Nft) -> None:
    """Uses nftables' own `queue`, or else the target that iptables uses."""
    try:
        nft.run(_table("queue num {};"))
    except NftError:
        nft.require_owned_tables()
        nft.run(_table(""))
        try:
            nft.send(nft_elements.batch(b"".join(map(_rule_with_iptables_target, _QUEUES))))
        except NftError:
            raise Failure(
                "this kernel cannot queue packets: it needs nft_queue, or nft_compat and xt_NFQUEUE"
            ) from None


def missing_modules(nft: Nft) -> str | None:
    """Names what the kernel lacks for queueing packets. Binds no queue and adds no rule."""
    if not _is_accepted(_CONFIGURE_QUEUE, _BIND_FAMILY):
        return "nfnetlink_queue"
    try:
        nft.check_table("chain probe { queue num 0; };")
    except NftError:
        if not _is_accepted(_GET_EXTENSION, _NFQUEUE_TARGET):
            return "nft_queue, or nft_compat and xt_NFQUEUE"
    return None


def _is_accepted(kind: int, attributes: bytes) -> bool:
    header = struct.pack("=IHH8xB3x", 20 + len(attributes), kind, REQUEST | _ACKNOWLEDGE, AF_INET)
    with netfilter_socket() as netlink:
        netlink.send(header + attributes)
        reply, code = struct.unpack_from("=4xH10xi", netlink.recv(4096))
    return bool(reply != _ERROR or not code)


def _table(rule: str) -> str:
    chains = "".join(f"chain {each.chain} {{ {rule.format(each.number)} }}\n" for each in _QUEUES)
    return f"table inet {LIVE_TABLE} {{\n{OWNED}\n{chains}}}\n"


def _rule_with_iptables_target(queue: QueueChain) -> bytes:
    """A netlink message, since libnftables has no words for that target."""
    target = (
        attribute(_TARGET_NAME, b"NFQUEUE\0")
        + attribute(_TARGET_REVISION, bytes(4))
        + attribute(_TARGET_INFO, struct.pack("=H6x", queue.number))
    )
    expression = attribute(_NAME, b"target\0") + attribute(_DATA | NESTED, target)
    body = (
        bytes([_INET, 0, 0, 0])
        + attribute(_TABLE, LIVE_TABLE.encode() + b"\0")
        + attribute(_CHAIN, queue.chain.encode() + b"\0")
        + attribute(_EXPRESSIONS | NESTED, attribute(_ELEMENT | NESTED, expression))
    )
    return struct.pack("=IHHII", 16 + len(body), _NEW_RULE, REQUEST | CREATE, 0, 0) + body
