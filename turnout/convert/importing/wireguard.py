"""A wg-quick file: one node, and its AllowedIPs as the split."""

from turnout.convert.importing import values
from turnout.convert.importing.documents import DocumentError
from turnout.convert.importing.findings import Findings, ForeignRule
from turnout.core.private import is_private_address
from turnout.core.verdict import DIRECT
from turnout.nodes.wg_quick import WgQuickError, parse_wg_quick, split_lines

_REFUSED = {
    **dict.fromkeys(("preup", "postup", "predown", "postdown"), "commands are never run"),
    **dict.fromkeys(("includedapplications", "excludedapplications"), "write app: rules for these"),
}
_EVERYTHING = ("0.0.0.0/0", "::/0")


def read(found: Findings, text: str, name: str) -> None:
    lines = split_lines(text)
    for index, line in enumerate(lines):
        key, _, value = (part.strip() for part in line.partition("#")[0].partition("="))
        place = f"line {index + 1} ({key})"
        if key.lower() in _REFUSED:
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
    action = found.add_node(name, wg_quick=text)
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
