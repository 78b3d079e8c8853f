"""Where each set that a rule can name is read from, and what must be downloaded for that."""

import contextlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

from turnout.config.model import GEODATA, Config, Remote
from turnout.config.paths import state_dir
from turnout.lists.geodata import MAX_FILE_BYTES
from turnout.lists.loading import SetLoader
from turnout.lists.model import ListError, Loaded
from turnout.lists.source import MAX_LIST_BYTES, Source
from turnout.storage.downloads import Feed, Shelf
from turnout.storage.files import make_folder


def cache_folder() -> Path:
    folder = state_dir() / "compiled"
    with contextlib.suppress(OSError):  # without it, sets are compiled every time
        make_folder(folder)
    return folder


def used_sets(config: Config) -> dict[str, int]:
    """Each set that the rules in force name, with the first line that does."""
    profile = config.active
    first_lines: dict[str, int] = {}
    if profile.enabled:
        for rule, line in zip(profile.rules, profile.lines, strict=True):
            for reference in rule.sets:
                first_lines.setdefault(reference, line)
    return first_lines


def file_name(reference: str) -> str:
    """`list:NAME` itself, or `geosite` or `geoip` for one of their categories."""
    return reference if reference.startswith("list:") else reference.partition(":")[0]


def origin_of(config: Config, reference: str) -> Path | Shelf:
    kind, _, name = reference.partition(":")
    if kind == "list":
        source, kind = config.lists[name].source, f"list {config.lists[name].format}"
    else:
        source = config.geosite if kind == "geosite" else config.geoip
    return Shelf(kind, source) if isinstance(source, Remote) else source


def source_of(config: Config, reference: str) -> Source | None:
    """None if it has not been fetched."""
    origin = origin_of(config, reference)
    if (path := origin.copy() if isinstance(origin, Shelf) else origin) is None:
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
        if isinstance(shelf := origin_of(config, f"list:{name}"), Shelf):
            vet = partial(vet_list, settings.format)
            feeds.append(Feed(f"list:{name}", shelf, MAX_LIST_BYTES, vet))
    for kind in GEODATA:
        categories = [each.partition(":")[2] for each in used if file_name(each) == kind]
        if isinstance(shelf := origin_of(config, kind), Shelf) and (categories or kind in also):
            feeds.append(
                Feed(kind, shelf, MAX_FILE_BYTES, partial(_vet_geodata, shelf, categories))
            )
    return feeds


def vet_list(format: str | None, path: Path) -> None:
    loaded = load_alone(Source(str(path), format))
    if isinstance(loaded, ListError):
        raise loaded
    if not len(loaded.members):
        raise ListError(f"{path}: it has no entries")


def _vet_geodata(shelf: Shelf, categories: list[str], path: Path) -> None:
    """A category that the old copy lacks as well is a mistake in the rules, not in the file."""
    kind, old = shelf.kind, shelf.copy()
    sources = [Source(str(path), kind, category) for category in categories or ["private"]]
    for source, result in SetLoader(cache_folder).load(sources).items():
        if isinstance(result, Loaded):
            if len(result.members):
                continue
            result = ListError(f"{path}: {kind}:{source.category} has no entries")
        elif " has no " not in str(result):  # the file itself cannot be read
            raise result
        before = load_alone(source._replace(path=str(old))) if old and categories else None
        if isinstance(before, Loaded) and len(before.members):
            raise result
