"""The DNS servers of a foreign configuration."""

from collections.abc import Iterable

from turnout.config.settings import domain, parse_server
from turnout.convert.importing.findings import Findings

BY_NAME_ONLY = "a DNS server can be chosen by a name's suffix or its route, not like this"
NO_FAKES = "Turnout routes by name without fake addresses"
NO_HOSTS = "Turnout has no table of fixed answers; the system's hosts file can hold them"
TUNING = "Turnout's resolver sees to this itself"


def server(written: str) -> str:
    if written.lower() in ("localhost", "local", "system://") or written.startswith("dhcp://"):
        return "system"
    try:
        parse_server(written)
    except ValueError as error:
        raise ValueError(f"a DNS server {error}") from None
    return written


def use(found: Findings, written: str, tunnelled: bool) -> None:
    spelled = server(written)
    route = "tunnel" if tunnelled and spelled != "system" else "direct"
    if spelled not in (servers := found.dns.setdefault(route, [])):
        servers.append(spelled)


def use_for(found: Findings, suffixes: Iterable[str], servers: Iterable[str]) -> None:
    spelled = list(map(server, servers))
    for suffix in suffixes:
        found.dns_names.setdefault(domain(suffix), spelled)
