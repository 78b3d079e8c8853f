"""Spells a foreign outbound as a share link or a wg-quick file, whose readers then judge it."""

from collections.abc import Iterable, Mapping
from urllib.parse import quote

from turnout.convert.importing.fields import joined, text
from turnout.core.addresses import show_endpoint
from turnout.nodes.link_syntax import parse_host, parse_port

CHAINED = "a node cannot be reached through another"
EVERYTHING = "0.0.0.0/0,::/0"


def endpoint(host: object, port: object) -> str:
    return show_endpoint(parse_host(text(host).strip("[]")), parse_port(text(port)))


def link(scheme: str, secrets: Iterable[object], server: str, options: Mapping[str, object]) -> str:
    user = ":".join(quote(text(secret), safe="") for secret in secrets).removesuffix(":")
    query = "&".join(
        f"{key}={quote(joined(value), safe='')}" for key, value in options.items() if value
    )
    return f"{scheme}://{user}{'@' * bool(user)}{server}{'?' * bool(query)}{query}"


def wg_quick(interface: Mapping[str, object], peers: Iterable[Mapping[str, object]]) -> str:
    lines = []
    for heading, section in [("Interface", interface), *(("Peer", peer) for peer in peers)]:
        lines.append(f"[{heading}]")
        lines += [f"{key} = {joined(value)}" for key, value in section.items() if value]
    if not all(line.isprintable() for line in lines):
        raise ValueError("a WireGuard setting holds a control character")
    return "\n".join(lines) + "\n"
