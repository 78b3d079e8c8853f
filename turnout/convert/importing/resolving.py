"""Records another tool's DNS servers and fixed answers in Turnout's terms."""

from collections.abc import Iterable

from turnout.config.settings import MAX_FIXED_ADDRESSES, hosts_key, names_key, parse_server
from turnout.convert.importing.findings import Findings
from turnout.core.addresses import as_address

BY_NAME_ONLY = "a DNS server is chosen by a name's suffix, its list or its route, not like this"
NO_FAKE_ADDRESSES = "Turnout routes by name without fake addresses"
TUNING = "Turnout's resolver sees to this itself"
WHOLE_DOMAIN = "a server that is chosen for a name serves that whole domain"


def server(written: str) -> str:
    if written.lower() in ("localhost", "local", "system://") or written.startswith("dhcp://"):
        return "system"
    if written.startswith("h3://"):  # the same service, over TCP
        written = written.replace("h3", "https", 1)
    try:
        parse_server(written)
    except ValueError as error:
        raise ValueError(f"a DNS server {error}") from None
    return written


def use_server(found: Findings, written: str, tunnelled: bool) -> None:
    spelled = server(written)
    route = "tunnel" if tunnelled and spelled != "system" else "direct"
    if spelled not in (servers := found.dns.setdefault(route, [])):
        servers.append(spelled)


def use_servers_for(found: Findings, names: str, servers: Iterable[str], place: str) -> None:
    """`names` is a suffix, `geosite:NAME` or `list:NAME`. The first to claim it keeps it."""
    try:
        key = names_key(names)
    except ValueError:
        raise ValueError(BY_NAME_ONLY) from None
    spelled = []
    for written in servers:
        with found.aside(place):
            spelled.append(server(written))
    if spelled:
        found.dns_names.setdefault(key, spelled)


def use_answers(found: Findings, names: Iterable[str], written: list[str]) -> None:
    addresses = [address for each in written if "%" not in each and (address := as_address(each))]
    if not 0 < len(addresses) == len(written) <= MAX_FIXED_ADDRESSES:
        raise ValueError(f"a fixed answer is from 1 to {MAX_FIXED_ADDRESSES} addresses, not a name")
    try:
        keys = [hosts_key(name) for name in names]
    except ValueError:
        raise ValueError("a fixed answer is for a name or a suffix") from None
    for key in keys:
        found.dns_hosts.setdefault(key, addresses)
