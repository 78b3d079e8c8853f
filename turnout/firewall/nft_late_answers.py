"""Keeps a late answer to a direct UDP flow from opening its port for a tunnelled one.

Once the flow's conntrack entry has made way for a tunnel's, the answer looks like a request, and
whatever is sent from that port would leave directly as the reply. So the ends of such flows are
kept in a set. Both tables have one: the live table's outlasts a flush, and the other's a crash.
"""

from turnout.core import marks
from turnout.firewall.nft_text import (
    FAMILIES,
    FLOW_MARK,
    Table,
    each_family,
    ends_type,
    set_flow_mark,
)

MAX_WAS_DIRECT = 65_536  # flows

_DATAGRAM = "IP saddr . udp sport . IP daddr . udp dport"
_ITS_ANSWER = "IP daddr . udp dport . IP saddr . udp sport"


def add_was_direct(table: Table) -> None:
    for _, version in FAMILIES:
        definition = f"type {ends_type(version)}; flags dynamic; timeout 2m; size {MAX_WAS_DIRECT};"
        table.sets[f"was_direct{version}"] = definition, []


def note_direct(match: str) -> list[str]:
    """Rules that put the ends of each matching datagram into the set."""
    return list(each_family(f"{match} update @was_direct# {{ {_DATAGRAM} }}"))


def note_revoked() -> list[str]:
    """Rules that note a flow which has lost its verdict, since that may have been direct."""
    return note_direct(f"{FLOW_MARK} == {marks.REVOKED:#x}")


def revoke_late_answers(match: str) -> list[str]:
    """Rules that have the reply to a matching answer judged, as a new flow is."""
    late = f"{match} {_ITS_ANSWER} @was_direct# fib daddr type local"
    return list(each_family(f"{late} {set_flow_mark(marks.REVOKED)} accept"))
