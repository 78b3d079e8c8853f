"""The values of a configuration that name other files."""

from collections.abc import Iterator
from typing import NamedTuple

from turnout.config.document import Document, Keys


class Reference(NamedTuple):
    keys: Keys
    written: str
    line: int

    @property
    def is_node(self) -> bool:
        return self.keys[0] == "nodes"


def references(document: Document) -> Iterator[Reference]:
    places: list[Keys] = [["geosite"], ["geoip"], ["geosite", "path"], ["geoip", "path"]]
    for section in ("nodes", "lists"):
        if (entries := document.get([section])) and isinstance(entries.data, dict):
            for name in entries.data:
                places += [[section, name], [section, name, "path"], [section, name, "url"]]
    for keys in places:
        value = document.get(keys)
        if value and isinstance(value.data, str) and not value.null and "://" not in value.data:
            yield Reference(keys, value.data, value.line)
