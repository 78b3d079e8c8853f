"""The `lists`, `geosite` and `geoip` keys: the files and URLs behind sets."""

import os
from collections.abc import Collection
from pathlib import Path

from turnout.config.model import DEFAULT_EVERY, GEODATA, ListSettings, Remote
from turnout.config.reader import Entries, Reader, filled, interval, one_of, suggestion
from turnout.config.tree import Value, show_key
from turnout.config.urls import parse_url
from turnout.core.conditions import LIST_NAME
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.lists.formats import READERS

BAD_NAME = "cannot name a list: use up to 64 letters, digits, '.', '_' and '-'"
_SOURCE_KEYS = ("path", "url", "every", "via")


def read_lists(
    reader: Reader, entries: Entries, routes: Collection[str]
) -> dict[str, ListSettings]:
    """`routes` has the names of the nodes and groups."""
    lists = {}
    for name, value in entries.items():
        if not LIST_NAME.fullmatch(name):
            reader.note(value.key_line, f"{show_key(name)} {BAD_NAME}")
            continue
        label = f"lists.{name}"
        keys = _keys(reader, value, label, (*_SOURCE_KEYS, "format"))
        format = reader.scalar(keys.get("format"), f"{label}.format", one_of(*READERS), None)
        if not keys.keys() & {"path", "url"}:
            reader.note(value.key_line, f"{label} needs the path of a file, or a URL")
        elif source := _read_source(reader, keys, label, routes, None):
            lists[name] = ListSettings(source, format)
    return lists


def read_geodata(reader: Reader, top: Entries, kind: str, routes: Collection[str]) -> Path | Remote:
    keys = _keys(reader, top[kind], kind, _SOURCE_KEYS) if kind in top else {}
    return _read_source(reader, keys, kind, routes, GEODATA[kind].url) or GEODATA[kind]


def read_remote(
    reader: Reader, url: str, keys: Entries, label: str, routes: Collection[str]
) -> Remote | None:
    """Reads `every` and `via` from `keys`, which has a `url` unless that is a default."""

    def route(text: str) -> str:
        if text.lower() in (DIRECT, TUNNEL):
            return text.lower()
        if text not in routes:
            hint = suggestion(text, [DIRECT, TUNNEL, *routes])
            raise ValueError(f"must be direct, tunnel, or the name of a node or group{hint}")
        return text

    every = reader.scalar(keys.get("every"), f"{label}.every", interval, DEFAULT_EVERY)
    via = reader.scalar(keys.get("via"), f"{label}.via", route, None)
    try:
        parse_url(url)
    except ValueError as error:
        reader.note((keys.get("url") or keys["path"]).line, f"the URL of {label} {error}")
        return None
    return Remote(url, every, via)


def _keys(reader: Reader, value: Value, label: str, known: Collection[str]) -> Entries:
    if isinstance(value.data, dict):
        return reader.section(value, label, known)
    return {} if value.null else {"path": value}


def _read_source(
    reader: Reader, keys: Entries, label: str, routes: Collection[str], default: str | None
) -> Path | Remote | None:
    if "path" in keys and "url" in keys:
        reader.note(keys["url"].line, f"{label} takes a path or a url, not both")
    written = reader.scalar(keys.get("url") or keys.get("path"), label, filled, default)
    if written is None:
        return None
    if "://" in written or "url" in keys:
        return read_remote(reader, written, keys, label, routes)
    for key in sorted(keys.keys() & {"every", "via"}):
        reader.note(keys[key].key_line, f"{label}.{key} is for a URL, and this is a file")
    return reader.path.absolute().parent / os.path.expanduser(written)
