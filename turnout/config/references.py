"""The values of a configuration that name other files."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from turnout.config.document import Document, Keys
from turnout.config.errors import ConfigError, Problem
from turnout.config.model import GEODATA
from turnout.config.node_files import locate
from turnout.nodes.interface import is_link
from turnout.storage.paths import SYSTEM_CONFIG

_PRIVATE_FOLDERS = ("/tmp", "/var/tmp")


class Reference(NamedTuple):
    keys: Keys
    written: str
    line: int

    @property
    def is_node(self) -> bool:
        return self.keys[0] == "nodes"

    @property
    def is_links(self) -> bool:
        return self.keys[0] == "subscriptions"

    @property
    def is_secret(self) -> bool:
        return self.is_node or self.is_links


def references(document: Document) -> Iterator[Reference]:
    places: list[Keys] = [[kind, *key] for key in ([], ["path"]) for kind in GEODATA]
    for section in ("nodes", "lists"):
        if (entries := document.get([section])) and isinstance(entries.data, dict):
            for name in entries.data:
                places += [[section, name], [section, name, "path"], [section, name, "url"]]
                places += [[section, name, "link"]] if section == "nodes" else []
    if (entries := document.get(["subscriptions"])) and isinstance(entries.data, dict):
        places += [["subscriptions", name, "path"] for name in entries.data]
    for keys in places:
        value = document.get(keys)
        if value and isinstance(value.data, str) and not value.null and not is_link(value.data):
            yield Reference(keys, value.data, value.line)


def refuse_unseen_files(text: str, config: Path) -> None:
    """The service has temporary folders of its own, so it could not start on a file in ours."""
    if config != SYSTEM_CONFIG or sys.platform != "linux":
        return
    problems = []
    for each in references(Document(text, config)):
        path = locate(each.written, config)
        for folder in _PRIVATE_FOLDERS:
            if any(way.is_relative_to(folder) for way in (path, Path(os.path.realpath(path)))):
                cause = f"the service cannot see {folder}: copy the file into {config.parent}"
                problems.append(Problem(config, each.line, cause))
    if problems:
        raise ConfigError.listing(problems)
