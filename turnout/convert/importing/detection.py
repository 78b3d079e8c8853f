"""Finds out whose configuration a file is, and hands it to that tool's reader.

A wg-quick file is read here: it is one node, with its AllowedIPs as the split.
"""

from pathlib import Path

from turnout.config.errors import ConfigError
from turnout.config.source import decode_source
from turnout.convert.importing import clash, singbox, values, xray
from turnout.convert.importing.fields import (
    DocumentError,
    Fields,
    folded,
    items,
    parse_json,
    parse_yaml,
)
from turnout.convert.importing.findings import Existing, Findings, ForeignRule
from turnout.core.private import is_private_address
from turnout.core.verdict import DIRECT
from turnout.lists.text import without_comments
from turnout.nodes.wireguard import WgQuickError, looks_like_wg_quick, parse_wg_quick, split_lines

_REFUSED = {
    **dict.fromkeys(("preup", "postup", "predown", "postdown"), "commands are never run"),
    **dict.fromkeys(("includedapplications", "excludedapplications"), "write app: rules for these"),
}
_EVERYTHING = ("0.0.0.0/0", "::/0")

MAX_FILE_BYTES = 16 * 2**20

_READERS = {"Xray": xray.read, "sing-box": singbox.read, "Clash": clash.read}
_UNKNOWN = "not an Xray, sing-box or Clash configuration, nor a wg-quick file"


def _read_wg_quick(found: Findings, text: str, name: str) -> None:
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


def read_foreign(data: bytes, path: Path, existing: Existing) -> tuple[str, Findings]:
    """The tool's name and what the file holds."""
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError.at(path, None, f"has more than {MAX_FILE_BYTES // 2**20} MiB")
    found = Findings(existing, path.parent)
    text = decode_source(data, path, errors="replace").text
    try:
        if looks_like_wg_quick(text):
            _read_wg_quick(found, text, path.stem)
            return "wg-quick", found
        document = _parse(decode_source(data, path).text.replace("\r\n", "\n").replace("\r", "\n"))
        tool = _tool_of(document)
        _READERS[tool](found, document)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError.at(path, getattr(error, "line", None), str(error)) from None
    return tool, found


def _parse(text: str) -> Fields:
    start = without_comments(text).lstrip()[:1]
    if start == "<":
        raise ValueError(f"this is an HTML page, {_UNKNOWN}")
    document = parse_json(text) if start in ("{", "[") else parse_yaml(text)
    if isinstance(document, str) and "://" in document:
        raise ValueError("holds share links: `turnout node add` takes those")
    if not isinstance(document, dict):
        raise ValueError(_UNKNOWN if start else "is empty")
    return {str(key): value for key, value in document.items()}


def _tool_of(document: Fields) -> str:
    top = folded(document)
    listed = items(top.get("outbounds")) + items(top.get("inbounds"))
    keys = {key for each in listed if isinstance(each, dict) for key in folded(each)}
    if "protocol" in keys or "routing" in top:
        return "Xray"
    if "type" in keys or "route" in top or "endpoints" in top:
        return "sing-box"
    if "payload" in top or top.keys() == {"version", "rules"}:
        raise ValueError("this is a rule list: `turnout list add` takes those")
    if top.keys() & {"proxies", "proxy-groups", "proxy-providers", "rules"}:
        return "Clash"
    raise ValueError(_UNKNOWN)
