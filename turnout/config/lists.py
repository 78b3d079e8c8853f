"""The `lists` section: the files behind `list:NAME`."""

import os
from pathlib import Path

from turnout.config.model import ListSettings
from turnout.config.reader import Entries, Reader, filled, one_of
from turnout.config.tree import Value, show_key
from turnout.core.conditions import LIST_NAME
from turnout.lists.formats import READERS


def read_lists(reader: Reader, entries: Entries) -> dict[str, ListSettings]:
    lists = {}
    for name, value in entries.items():
        if not LIST_NAME.fullmatch(name):
            cause = "cannot name a list: use up to 64 letters, digits, '.', '_' and '-'"
            reader.note(value.key_line, f"{show_key(name)} {cause}")
        elif settings := _read_list(reader, value, f"lists.{name}"):
            lists[name] = settings
    return lists


def _read_list(reader: Reader, value: Value, label: str) -> ListSettings | None:
    keys = {} if value.null else {"path": value}
    if isinstance(value.data, dict):
        keys = reader.section(value, label, ("path", "format"))
    if "path" not in keys:
        reader.note(value.key_line, f"{label} needs the path of a file")
    path = reader.scalar(keys.get("path"), label, _file, None)
    format = reader.scalar(keys.get("format"), f"{label}.format", one_of(*READERS), None)
    return None if path is None else ListSettings(reader.path.absolute().parent / path, format)


def _file(text: str) -> Path:
    if "://" in text:
        raise ValueError("must be a file: URLs are not supported yet")
    return Path(os.path.expanduser(filled(text)))
