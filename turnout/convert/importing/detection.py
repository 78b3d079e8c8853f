"""Finds out whose configuration a file is, and hands it to that tool's reader."""

from pathlib import Path

from turnout.config.errors import ConfigError
from turnout.config.source import decode_source
from turnout.convert.importing import clash, singbox, wireguard, xray
from turnout.convert.importing.documents import parse_json, parse_yaml
from turnout.convert.importing.fields import Fields, folded, items
from turnout.convert.importing.findings import Existing, Findings
from turnout.lists.loose_json import without_comments
from turnout.nodes.wg_quick import looks_like_wg_quick

MAX_FILE_BYTES = 16 * 2**20

_READERS = {"Xray": xray.read, "sing-box": singbox.read, "Clash": clash.read}
_UNKNOWN = "not an Xray, sing-box or Clash configuration, nor a wg-quick file"


def read_foreign(data: bytes, path: Path, existing: Existing) -> tuple[str, Findings]:
    """The tool's name and what the file holds."""
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError.at(path, None, f"has more than {MAX_FILE_BYTES // 2**20} MiB")
    found = Findings(existing, path.parent)
    text = decode_source(data, path, errors="replace").text
    try:
        if looks_like_wg_quick(text):
            wireguard.read(found, text, path.stem)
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
