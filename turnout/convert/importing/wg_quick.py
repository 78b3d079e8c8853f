"""Reads a wg-quick file: one node, with its AllowedIPs as the split."""

import re

from turnout.config.edits import AddNode
from turnout.convert.importing import values
from turnout.convert.importing.fields import DocumentError
from turnout.convert.importing.findings import Findings, ForeignRule
from turnout.core.private import is_private_address
from turnout.core.verdict import DIRECT
from turnout.nodes.wireguard import WgQuickError, parse_wg_quick, split_lines

_COMMANDS = ("preup", "postup", "predown", "postdown")
_REFUSED = {
    **dict.fromkeys(_COMMANDS, "commands are never run"),
    **dict.fromkeys(("includedapplications", "excludedapplications"), "write app: rules for these"),
}
_EVERYTHING = ("0.0.0.0/0", "::/0")

# What wg-quick's manual gives, and providers copy. Some spare the LAN too, as Turnout does.
_KILL_SWITCH = re.compile(
    r"(?:/usr)?(?:/sbin/)?ip6?tables(?: -w)? -[IAD] OUTPUT ! -o %i"
    r" -m mark ! --mark \$\(wg show %i fwmark\) -m addrtype ! --dst-type LOCAL"
    r"(?: ! -d (?P<spared>[0-9a-f.:]+)/[0-9]+)? -j (?:REJECT|DROP)"
)


def _is_kill_switch(commands: str) -> bool:
    each = (" ".join(command.split()) for command in re.split("&&|;", commands))
    matches = [_KILL_SWITCH.fullmatch(command) for command in each if command]
    return bool(matches) and all(
        match and (not match["spared"] or is_private_address(match["spared"])) for match in matches
    )


def read(found: Findings, text: str, name: str) -> None:
    lines = split_lines(text)
    for index, line in enumerate(lines):
        key, _, value = (part.strip() for part in line.partition("#")[0].partition("="))
        place = f"line {index + 1} ({key})"
        if key.lower() in _COMMANDS and _is_kill_switch(value):
            found.kill_switch = True
            found.note(place, "is never run: Turnout's kill switch does this, with the gateway on")
            lines[index] = ""
        elif key.lower() in _REFUSED:
            found.refuse(place, _REFUSED[key.lower()])
            lines[index] = ""
        elif key.lower() == "table" and value.lower() not in ("auto", "main"):
            found.refuse(place, "the routes are made elsewhere; skipping routes all of AllowedIPs")
        elif key.lower() in ("listenport", "fwmark", "saveconfig"):
            found.ignore(place, "Turnout chooses its own ports and marks")
            lines[index] = ""
    try:
        node = parse_wg_quick(text := "\n".join(lines))
    except WgQuickError as error:
        raise DocumentError(error.line, str(error)) from None
    if not all(peer.host for peer in node.peers):
        found.refuse("[Peer]", "one without an Endpoint must call in, and an import opens no port")
    action = found.add_node(name, AddNode("", wg_quick=text))
    allowed = [str(network) for peer in node.peers for network in peer.allowed]
    found.private_direct = True

    def route(networks: list[str], to: str, given: bool) -> None:
        tests = values.any_value(found, "AllowedIPs", networks, lambda n: values.network(n, given))
        found.rules.append(ForeignRule("AllowedIPs", tests, to))

    if _EVERYTHING[0] not in allowed:
        route(allowed, action, given=False)
        return
    found.default = action
    inside = [server for server in node.dns_servers if is_private_address(server)]
    route([each for each in allowed if each not in _EVERYTHING] + inside, action, given=True)
    found.note("AllowedIPs", "all private networks go direct, not just the attached ones")
    if _EVERYTHING[1] not in allowed:
        route([_EVERYTHING[1]], DIRECT, given=True)
        found.note("AllowedIPs", "has no ::/0, so IPv6 addresses go direct, as with wg-quick")
