"""Finds out whose configuration a file is, and hands it to that tool's reader."""

import re
from pathlib import Path

from turnout.config.edits import AddSubscription
from turnout.config.errors import ConfigError
from turnout.config.members import read_links
from turnout.config.source import decode_source
from turnout.convert.importing import clash, singbox, wg_quick, xray
from turnout.convert.importing.fields import Fields, folded, items, parse_json, parse_yaml
from turnout.convert.importing.findings import Existing, Findings
from turnout.lists.text import without_comments
from turnout.nodes.link_syntax import decode_base64
from turnout.nodes.wireguard import looks_like_wg_quick

MAX_FILE_BYTES = 16 * 2**20

_READERS = {
    "Xray": xray.read,
    "v2rayN": xray.read_v2rayn,
    "sing-box": singbox.read,
    "Clash": clash.read,
}
_UNKNOWN = "not an Xray, v2rayN, sing-box or Clash configuration, a wg-quick file or share links"
_LINK = re.compile(r"^[ \t]*[a-z][a-z0-9+]*://", re.I | re.M)
_KEY = re.compile(r"^[\w-]+:(?!//)|^\s*[{\[]", re.M)


def read_foreign(
    data: bytes, path: Path, existing: Existing, url: str | None = None
) -> tuple[str, Findings]:
    """The tool's name and what the file holds. With `url`, `path` is only what to call it."""
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError.at(path, None, f"has more than {MAX_FILE_BYTES // 2**20} MiB")
    found = Findings(existing, None if url else path.parent)
    text = decode_source(data, path, errors="replace").text
    try:
        if looks_like_wg_quick(text):
            wg_quick.read(found, text, path.stem)
            return "wg-quick", found
        if _holds_links(text):
            _read_links(found, text, path, url)
            return "share links", found
        document = _parse(decode_source(data, path).text.replace("\r\n", "\n").replace("\r", "\n"))
        tool = _tool_of(document)
        _READERS[tool](found, document)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError.at(path, getattr(error, "line", None), str(error)) from None
    return tool, found


def _holds_links(text: str) -> bool:
    if _KEY.search(text):
        return False
    packed = "".join(line for line in text.split("=")[0].splitlines() if line[:1] != "#")
    return bool(_LINK.search(text)) or b"://" in (decode_base64(packed) or b"")


def _read_links(found: Findings, text: str, path: Path, url: str | None) -> None:
    """They become a subscription, which is selected."""
    contents = read_links(text.encode())
    for remark in filter(None, (contents.skipped, *contents.notices)):
        found.note("links", remark)
    entry = AddSubscription("", url) if url else AddSubscription("", contents=text)
    found.default = found.add_subscription(path.stem, entry, url or contents)
    found.has_rules = False


def _parse(text: str) -> Fields:
    start = without_comments(text).lstrip()[:1]
    if start == "<":
        raise ValueError(f"this is an HTML page, {_UNKNOWN}")
    document = parse_json(text) if start in ("{", "[") else parse_yaml(text)
    if isinstance(document, list) and _are_v2rayn_rules(document):
        return {"rules": document}
    if not isinstance(document, dict):
        raise ValueError(_UNKNOWN if start else "is empty")
    return {str(key): value for key, value in document.items()}


def _are_v2rayn_rules(rules: list[object]) -> bool:
    return any(isinstance(rule, dict) and "outboundtag" in folded(rule) for rule in rules)


def _tool_of(document: Fields) -> str:
    top = folded(document)
    listed = items(top.get("outbounds")) + items(top.get("inbounds"))
    keys = {key for each in listed if isinstance(each, dict) for key in folded(each)}
    if "protocol" in keys or "routing" in top:
        return "Xray"
    if "type" in keys or "route" in top or "endpoints" in top:
        return "sing-box"
    if _are_v2rayn_rules(items(document.get("rules"))):
        return "v2rayN"
    if "payload" in top or top.keys() == {"version", "rules"}:
        raise ValueError("this is a rule list: `turnout list add` takes those")
    if top.keys() & {"proxies", "proxy-groups", "proxy-providers", "rules"}:
        return "Clash"
    raise ValueError(_UNKNOWN)
