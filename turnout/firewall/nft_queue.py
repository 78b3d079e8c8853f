"""The live table's chain that queues a packet for the daemon. No refill of the table changes it."""

import struct

from turnout.core.errors import Failure
from turnout.firewall import nft_elements
from turnout.firewall.backend import LIVE_TABLE
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.netlink import CREATE, NESTED, REQUEST, attribute
from turnout.firewall.nft_text import OWNED

NUMBER = 7420
CHAIN = "to_daemon"

_NEW_RULE, _INET = 10 << 8 | 6, 1
_TABLE, _CHAIN, _EXPRESSIONS = 1, 2, 4
_ELEMENT, _NAME, _DATA = 1, 1, 2
_TARGET_NAME, _TARGET_REVISION, _TARGET_INFO = 1, 2, 3


def add_queue_chain(nft: Nft) -> None:
    """A kernel without nftables' own `queue` may still have the target that iptables uses."""
    try:
        nft.run(_table(f"queue num {NUMBER};"))
    except NftError:
        nft.require_owned_tables()
        nft.run(_table(""))
        try:
            nft.send(nft_elements.batch(_rule_with_iptables_target()))
        except NftError:
            raise Failure(
                "this kernel cannot queue packets: it needs nft_queue, or nft_compat and xt_NFQUEUE"
            ) from None


def _table(rule: str) -> str:
    return f"table inet {LIVE_TABLE} {{\n{OWNED}\nchain {CHAIN} {{ {rule} }}\n}}\n"


def _rule_with_iptables_target() -> bytes:
    """libnftables has no words for it."""
    target = (
        attribute(_TARGET_NAME, b"NFQUEUE\0")
        + attribute(_TARGET_REVISION, bytes(4))
        + attribute(_TARGET_INFO, struct.pack("=H6x", NUMBER))
    )
    expression = attribute(_NAME, b"target\0") + attribute(_DATA | NESTED, target)
    body = (
        bytes([_INET, 0, 0, 0])
        + attribute(_TABLE, LIVE_TABLE.encode() + b"\0")
        + attribute(_CHAIN, CHAIN.encode() + b"\0")
        + attribute(_EXPRESSIONS | NESTED, attribute(_ELEMENT | NESTED, expression))
    )
    return struct.pack("=IHHII", 16 + len(body), _NEW_RULE, REQUEST | CREATE, 0, 0) + body
