"""Reads the `lists` and geodata keys, and finds the file or download behind each set."""

import contextlib
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

from turnout.config.edits import AddList
from turnout.config.model import GEODATA, Config, ListSettings
from turnout.config.reader import Entries, Reader, filled, interval, one_of, suggestion
from turnout.config.tree import Value, show_key
from turnout.config.urls import parse_url
from turnout.core.conditions import LIST_NAME
from turnout.core.errors import BadInput
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.lists.geodata import MAX_FILE_BYTES
from turnout.lists.loading import SetLoader
from turnout.lists.model import ListError, Loaded
from turnout.lists.source import MAX_LIST_BYTES, Source
from turnout.storage.downloads import DEFAULT_EVERY, DownloadCache, Feed, Remote
from turnout.storage.files import make_folder
from turnout.storage.paths import state_dir

BAD_NAME = "cannot name a list: use up to 64 letters, digits, '.', '_' and '-'"
NAME_TAKEN = "replace it, or pick another name"
_SOURCE_KEYS = ("path", "url", "every", "via")


def read_lists(
    reader: Reader, entries: Entries, routes: Collection[str]
) -> dict[str, ListSettings]:
    """`routes` has the names of the nodes and groups."""
    if not entries:
        return {}
    from turnout.lists.formats import READERS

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


def cache_folder() -> Path:
    folder = state_dir() / "compiled"
    with contextlib.suppress(OSError):  # without it, sets are compiled every time
        make_folder(folder)
    return folder


def used_sets(config: Config) -> dict[str, int]:
    """Each set that the rules in force or `dns.names` name, with the first line that does."""
    profile = config.active
    first_lines: dict[str, int] = {}
    if profile.enabled:
        for rule, line in zip(profile.rules, profile.lines, strict=True):
            for reference in rule.sets:
                first_lines.setdefault(reference, line)
    for each in config.dns.sets:
        first_lines.setdefault(each.reference, each.line)
    return first_lines


def file_name(reference: str) -> str:
    """`list:NAME` itself, or `geosite`, `geoip` or `asn` for one of their categories."""
    return reference if reference.startswith("list:") else reference.partition(":")[0]


def origin_of(config: Config, reference: str) -> Path | DownloadCache:
    kind, _, name = reference.partition(":")
    if kind == "list":
        source, kind = config.lists[name].source, f"list {config.lists[name].format}"
    else:
        source = {"geosite": config.geosite, "geoip": config.geoip, "asn": config.asn}[kind]
    return DownloadCache(kind, source) if isinstance(source, Remote) else source


def source_of(config: Config, reference: str) -> Source | None:
    """None if it has not been fetched."""
    origin = origin_of(config, reference)
    if (path := origin.copy() if isinstance(origin, DownloadCache) else origin) is None:
        return None
    kind, _, name = reference.partition(":")
    if kind == "list":
        return Source(str(path), config.lists[name].format)
    return Source(str(path), kind, name)


def load_alone(source: Source) -> Loaded | ListError:
    return SetLoader(cache_folder).load([source])[source]


def list_feeds(config: Config, also: Collection[str] = ()) -> list[Feed]:
    """Every list with a URL, and the geodata that the rules use or `also` names."""
    feeds, used = [], used_sets(config)
    for name, settings in config.lists.items():
        if isinstance(cache := origin_of(config, f"list:{name}"), DownloadCache):
            validate = partial(validate_list, settings.format)
            feeds.append(Feed(f"list:{name}", cache, MAX_LIST_BYTES, validate))
    for kind in GEODATA:
        categories = [each.partition(":")[2] for each in used if file_name(each) == kind]
        if isinstance(cache := origin_of(config, kind), DownloadCache) and (
            categories or kind in also
        ):
            feeds.append(
                Feed(kind, cache, MAX_FILE_BYTES, partial(_validate_geodata, cache, categories))
            )
    return feeds


def trial_feed(config: Config, edit: AddList) -> Feed | None:
    """The download that the edit would bring about, or None for a file. Raises BadInput."""
    from turnout.lists.formats import READERS

    old = config.lists.get(edit.name)
    if not LIST_NAME.fullmatch(edit.name):
        raise BadInput(f"{show_key(edit.name)} {BAD_NAME}")
    if old and not edit.replace:
        raise BadInput(f"there is already a list named {edit.name}: {NAME_TAKEN}")
    if edit.format not in (None, *READERS):
        raise BadInput(f"a list's format is one of {', '.join(READERS)}")
    if edit.url is None:
        return None
    try:
        parse_url(url := edit.url.strip())
    except ValueError as error:
        raise BadInput(f"the address {error}") from None
    via = edit.via or (old.source.via if old and isinstance(old.source, Remote) else None)
    if via and via.lower() in (DIRECT, TUNNEL):
        via = via.lower()
    elif via and via not in (*config.nodes, *config.groups):
        raise BadInput("via must be direct, tunnel, or the name of a node or group")
    cache = DownloadCache(f"list {edit.format}", Remote(url, via=via))
    return Feed(f"list:{edit.name}", cache, MAX_LIST_BYTES, partial(validate_list, edit.format))


def validate_list(format: str | None, path: Path) -> None:
    loaded = load_alone(Source(str(path), format))
    if isinstance(loaded, ListError):
        raise loaded
    if not len(loaded.members):
        raise ListError(f"{path}: it has no entries")


def _validate_geodata(cache: DownloadCache, categories: list[str], path: Path) -> None:
    """A category that the old copy lacks as well is a mistake in the rules, not in the file."""
    kind, old = cache.kind, cache.copy()
    sources = [Source(str(path), kind, category) for category in categories or ["private"]]
    for source, result in SetLoader(cache_folder).load(sources).items():
        if isinstance(result, Loaded):
            if len(result.members) or kind == "asn":  # an operator may give up its networks
                continue
            result = ListError(f"{path}: {kind}:{source.category} has no entries")
        elif not result.lacks_category:  # the file itself cannot be read
            raise result
        before = load_alone(source._replace(path=str(old))) if old and categories else None
        if isinstance(before, Loaded) and len(before.members):
            raise result
