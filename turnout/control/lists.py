"""What is reported about lists and their downloads. Of a URL, only the host is shown."""

import time
from pathlib import Path

from turnout.config.lists import file_name, load_alone, origin_of, source_of, used_sets
from turnout.config.model import GEODATA, Config
from turnout.config.urls import parse_url
from turnout.control.messages import ListInfo, SkippedLine
from turnout.lists.model import ListError
from turnout.storage.downloads import DownloadCache


def describe_lists(config: Config, only: str | None = None) -> list[ListInfo]:
    """Every list, and the geodata that is in use or asked for. Blocks while they compile."""
    used = used_sets(config)
    parts = {name: [f"list:{name}"] for name in config.lists}
    for kind in GEODATA:
        categories = [reference for reference in used if file_name(reference) == kind]
        if categories or only == kind:
            parts[f"{kind}:" if kind in parts else kind] = [kind, *categories]
    return [
        _describe(config, name, references)
        for name, references in parts.items()
        if only in (None, name, references[0])
    ]


def _describe(config: Config, name: str, references: list[str]) -> ListInfo:
    origin = origin_of(config, references[0])
    info = ListInfo(name=name, source=str(origin))
    path = origin.copy() if isinstance(origin, DownloadCache) else origin
    if path is not None:
        _add_file(info, path)
    if isinstance(origin, DownloadCache):
        record, remote = origin.record(), origin.remote
        info.source, info.every, info.via = repr(parse_url(remote.url)), remote.every, remote.via
        info.updated, info.checked, info.error = record.changed, record.checked, record.error
    if info.updated is not None:
        info.age = max(0.0, time.time() - info.updated)
    for reference in references:
        if reference in GEODATA or (source := source_of(config, reference)) is None:
            continue
        if isinstance(loaded := load_alone(source), ListError):
            info.error = str(loaded)
            continue
        skipped = loaded.report.skipped
        info.format, info.entries = loaded.report.format, (info.entries or 0) + len(loaded.members)
        info.skipped += skipped.count
        info.skipped_lines += [SkippedLine(e.line, e.text, e.cause) for e in skipped.examples]
    return info


def _add_file(info: ListInfo, path: Path) -> None:
    try:
        found = path.stat()
    except OSError as error:
        info.error = f"{path}: cannot be read: {error.strerror}"
    else:
        info.size, info.updated = found.st_size, found.st_mtime
