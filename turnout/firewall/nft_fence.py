"""The fence, which keeps what the rules let out on one network from leaving by another.

The kernel changes networks before the daemon hears of it. Until the daemon has judged its flows
again, direct packets and its own are dropped if they head for a link or a MAC that is new.
"""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network

from turnout.core import marks
from turnout.core.networks import KnownLink
from turnout.firewall.nft_text import OWNED, PACKET_MARK, address, any_mark, link, listed

_TABLE = "turnout_fence"
_LOCAL = ("169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32", "fe80::/10", "ff00::/8")
_OTHERS = f"{PACKET_MARK} != {any_mark(marks.DIRECT, marks.SELF)} accept"


def fence_script(links: Sequence[KnownLink]) -> str:
    """Replaces the fence, or removes it if there is no link."""
    script = "".join(
        f"table {family} {_TABLE} {{ {OWNED} }}\ndelete table {family} {_TABLE}\n"
        for family in ("inet", "netdev")
    )
    if not links:
        return script
    # Containers' bridges come and go, and are no way out.
    accepted = ['oifname "lo"', 'oifname "turnout*"', 'meta oifkind "bridge"', "ct direction reply"]
    for each in links:
        if each.neighbours:
            accepted.append(f"meta oif {each.index:d}")
            # Only this hook comes after the kernel has chosen the MAC.
            hook = f"egress device {link(each.name)} priority 0"
            known = f"ether daddr {listed(map(address, sorted(each.neighbours)))}"
            script += _table("netdev", f"link{each.index:d}", hook, [known, *_destinations(each)])
        else:
            accepted += [f"meta oif {each.index:d} {match}" for match in _destinations(each)]
    return script + _table("inet", "links", "postrouting priority 210", accepted)


def _destinations(known: KnownLink) -> Iterator[str]:
    networks = [ip_network(each, strict=False) for each in known.networks.union(_LOCAL)]
    ipv4 = collapse_addresses(each for each in networks if isinstance(each, IPv4Network))
    ipv6 = collapse_addresses(each for each in networks if isinstance(each, IPv6Network))
    yield f"ip daddr {listed(ipv4)}"
    yield f"ip6 daddr {listed(ipv6)}"


def _table(family: str, chain: str, hook: str, accepted: list[str]) -> str:
    rules = "\n".join([_OTHERS, *(f"{match} accept" for match in accepted), "counter drop"])
    body = f"chain {chain} {{\ntype filter hook {hook};\n{rules}\n}}"
    return f"table {family} {_TABLE} {{\n{OWNED}\n{body}\n}}\n"
