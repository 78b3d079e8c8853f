"""Edits YAML by splicing its text, so that everything else stays as it was written.

Each result is read back and compared with what was meant. A layout that cannot be spliced is
refused, never damaged. A new value is quoted only where a reader could take it for something else.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import yaml
from yaml.resolver import Resolver

from turnout.config.errors import ConfigError
from turnout.config.tree import Value, parse_tree

_PLAIN = re.compile(r"(?!.*(?:: | #|:$| $))[\w/].*")
_FLOW_SIGNS = re.compile(r"[,\[\]{}?:]")

_FILLER = r"(?:\s|#[^\r\n]*+|[&!]\S*+)*+"
_DASH = re.compile(_FILLER + "-")
_COMMA = re.compile(_FILLER + ",")
_COLON = re.compile(_FILLER + r":(?:[ \t]+[&!]\S*)*")  # with the value's anchor and tag
_REST_OF_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)?")


Data: TypeAlias = "str | int | bool | list[Data] | dict[str, Data] | None"


def inline(data: Data, *, flow: bool = False, quote: str = "") -> str:
    """One line. `flow` says that it stands inside brackets; `quote` is the style to keep."""
    if isinstance(data, dict):
        pairs = (f"{inline(k, flow=True)}: {inline(v, flow=True)}" for k, v in data.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(data, list):
        return "[" + ", ".join(inline(item, flow=True) for item in data) + "]"
    if not isinstance(data, str):
        return "null" if data is None else str(data).lower()
    if quote == '"' or not data.isprintable():
        return yaml.safe_dump(data, default_style='"', allow_unicode=True, width=2**30).rstrip()
    if quote != "'" and _reads_as_text(data) and not (flow and _FLOW_SIGNS.search(data)):
        return data
    return "'" + data.replace("'", "''") + "'"


def block_lines(data: Data, column: int) -> list[str]:
    indent = " " * column
    if isinstance(data, list):
        return [f"{indent}- {inline(item)}" for item in data]
    if not isinstance(data, dict):
        return [indent + inline(data)]
    lines = []
    for key, child in data.items():
        if isinstance(child, list | dict) and child:
            lines += [f"{indent}{inline(key)}:", *block_lines(child, column + 2)]
        else:
            lines.append(f"{indent}{inline(key)}: {inline(child)}")
    return lines


def _reads_as_text(text: str) -> bool:
    guesses = Resolver.yaml_implicit_resolvers.get(text[:1], ())
    return bool(_PLAIN.fullmatch(text)) and not any(pattern.match(text) for _, pattern in guesses)


Keys = Sequence[str | int]


class Document:
    def __init__(self, text: str, path: Path) -> None:
        self.text = text
        self.path = path
        self.root = parse_tree(text, path)
        ending = re.search(r"\r\n|\r|\n", text)
        self._newline = ending[0] if ending else "\n"

    def get(self, keys: Keys) -> Value | None:
        value = self.root
        for key in keys:
            children: Any = value.data
            if isinstance(children, str) or isinstance(children, list) != isinstance(key, int):
                return None
            try:
                value = children[key]
            except LookupError:
                return None
        return value

    def set(self, keys: Keys, data: Data) -> None:
        """Sets a key, making the sections above it, or replaces a list's item."""
        with self._changing(keys[:-1], {}) as meant:
            meant[keys[-1]] = _as_read(data)
            if old := self.get(keys):
                self._replace(old, data, self._at(keys[:-1]))
                return
            while not (parent := self.get(keys[:-1])):
                keys, data = keys[:-1], {str(keys[-1]): data}
            self._add(parent, keys[:-1], {str(keys[-1]): data}, None)

    def add_keys(self, keys: Keys, entries: dict[str, Data]) -> None:
        """Adds keys that a section lacks, in one change, since each change reads the text again."""
        if not (parent := self.get(keys)) or parent.null:
            self.set(keys, entries)
            return
        with self._changing(keys, {}) as meant:
            meant.update(_as_read(entries))
            self._add(parent, keys, entries, None)

    def insert_items(self, keys: Keys, runs: Mapping[int, list[Data]]) -> None:
        """Inserts each run before the item at its index. The list may be missing or null."""
        if not runs:
            return
        if not (parent := self.get(keys)):
            self.set(keys, runs[0])
            return
        with self._changing(keys, []) as meant:
            # Last first, here and below, so that the positions still to be used stay true.
            for index in sorted(runs, reverse=True):
                meant[index:index] = _as_read(runs[index])
                self._add(parent, keys, runs[index], index)

    def set_items(self, keys: Keys, items: Mapping[int, Data]) -> None:
        if not items:
            return
        with self._changing(keys, []) as meant:
            for index in sorted(items, reverse=True):
                meant[index] = _as_read(items[index])
                self._replace(self._at([*keys, index]), items[index], self._at(keys))

    def delete_items(self, keys: Keys, indexes: Collection[int]) -> None:
        if not indexes:
            return
        parent = self._at(keys)
        if parent.style:  # neighbours share their commas
            for index in sorted(indexes, reverse=True):
                self.delete([*keys, index])
            return
        with self._changing(keys, []) as meant:
            for index in sorted(indexes, reverse=True):
                del meant[index]
                self._cut(parent, self._at([*keys, index]))
            if not meant:
                self._mark_empty(parent)

    def has_comment(self, keys: Keys) -> bool:
        value = self._at(keys)
        return "#" in self.text[value.start : self._line_end(value.end)]

    def delete(self, keys: Keys) -> None:
        """Deletes a key or an item that exists, with the comment on its own line."""
        parent = self._at(keys[:-1])
        with self._changing(keys[:-1], {}) as meant:
            del meant[keys[-1]]
            self._cut(parent, self._at(keys))
            if not meant:
                self._mark_empty(parent)

    def clear(self, keys: Keys) -> None:
        """Deletes every item of a list that exists."""
        parent = self._at(keys)
        with self._changing(keys, []) as meant:
            meant.clear()
            if parent.style:
                self._splice(parent.start, parent.end, "[]")
                return
            items = _children(parent)
            ends = [parent.start, *(item.end for item in items[:-1])]
            kept, position = [], 0
            for previous, item in zip(ends, items, strict=True):
                kept.append(self.text[position : self._line_start(self._dash_after(previous))])
                position = self._line_end(item.end)
            self.text = "".join(kept) + self.text[position:]
            self._mark_empty(parent)

    def move(self, keys: Keys, index: int, to: int) -> None:
        """Moves a list's item, with the comment on its own line, so that it has index `to`."""
        if index == to:
            return
        parent, item = self._at(keys), self._at([*keys, index])
        with self._changing(keys, []) as meant:
            meant.insert(to, meant.pop(index))
            start, end = (item.start, item.end) if parent.style else self._lines_of(parent, item)
            source = self.text[start:end]
            self._cut(parent, item)
            self.root = parse_tree(self.text, self.path)
            if parent.style:
                self._insert_flow(self._at(keys), to, source)
            else:
                self._insert_lines(self._slot(self._at(keys), to), [source.rstrip("\r\n")])

    def reorder(self, keys: Keys, order: Sequence[int]) -> None:
        """`order` has each item's present index. Comments above and beside an item go with it."""
        if list(order) == sorted(order):
            return
        parent = self._at(keys)
        with self._changing(keys, []) as meant:
            meant[:] = [meant[index] for index in order]
            items = _children(parent)
            if parent.style:
                spans, ending = [(item.start, item.end) for item in items], ""
            else:
                edges = [self._slot(parent, index) for index in range(len(items) + 1)]
                spans, ending = list(pairwise(edges)), self._newline
            pieces, position = [], 0
            for (start, end), index in zip(spans, order, strict=True):
                source = self.text[slice(*spans[index])]
                pieces += [self.text[position:start], source.rstrip("\r\n") + ending]
                position = end
            self.text = "".join(pieces) + self.text[position:]

    @contextmanager
    def _changing(self, keys: Keys, empty: list[Any] | dict[str, Any]) -> Iterator[Any]:
        """Yields the data at `keys` to change as meant, then holds the new text to that."""
        before = self.text, self.root
        line = (self.get(keys) or self.root).key_line
        top = {"": self.root.plain()}
        meant: Any = top
        try:
            for depth, key in enumerate(["", *keys]):
                if isinstance(meant, dict) and meant.get(key) is None:
                    meant[key] = empty if depth == len(keys) else {}
                meant = meant[key]
            yield meant
            self.root = parse_tree(self.text, self.path)
            if self.root.plain() == top[""]:
                return
        except (ConfigError, LookupError, TypeError, AttributeError, ValueError):
            pass  # the text does not have the shape that the edit needs
        self.text, self.root = before
        cause = "cannot edit this safely (is it shared through a YAML anchor?); change it by hand"
        raise ConfigError.at(self.path, line, cause)

    def _at(self, keys: Keys) -> Value:
        if value := self.get(keys):
            return value
        raise KeyError(keys)

    def _replace(self, old: Value, data: Data, parent: Value) -> None:
        if isinstance(data, list | dict) and data and old.key and not parent.style and not old.data:
            self._open_block(old, data)
            return
        if old.key and old.data and not old.style and not isinstance(old.data, str):
            self._replace_block(old.key, old, data)
            return
        new = inline(data, flow=bool(parent.style), quote=old.style)
        if old.start == old.end and self.text[old.start - 1] != " ":
            new = " " + new
        self._splice(old.start, old.end, new)

    def _replace_block(self, key: Value, old: Value, data: Data) -> None:
        """A block stays a block, since one may stand in its key's column and `[]` may not."""
        first = old.first_key if isinstance(old.data, dict) else self._dash_after(old.start)
        is_same_kind = isinstance(data, dict) == isinstance(old.data, dict)
        if data and isinstance(data, list | dict) and is_same_kind:
            column = self._column(first)
            self._splice(first, old.end, self._newline.join(block_lines(data, column))[column:])
            return
        self._splice(self._line_start(first), self._line_end(old.end), "")
        at = self._after(_COLON, key.end)
        self._splice(at, at, f" {inline(data, flow=False)}")

    def _add(self, parent: Value, keys: Keys, new: Data, index: int | None) -> None:
        """Adds the entries or items of `new` to `parent`; None puts it last."""
        if parent.null or not parent.data:
            above = self._at(keys[:-1])
            if not keys:
                self._splice(parent.start, parent.end, "")
                self._insert_lines(len(self.text), block_lines(new, 0))
            elif parent.key and not above.style:
                self._open_block(parent, new)
            else:
                self._replace(parent, new, above)
        elif parent.style:
            self._insert_flow(parent, index, inline(new, flow=True)[1:-1])
        elif index is None:
            column = self._column(parent.first_key)
            self._insert_lines(self._line_end(parent.end), block_lines(new, column))
        else:
            column = self._column(self._dash_after(parent.start))
            self._insert_lines(self._slot(parent, index), block_lines(new, column))

    def _open_block(self, empty: Value, data: Data) -> None:
        """Turns `key:`, `key: null` or `key: []` into a block that holds `data`."""
        key = empty.key or empty
        column = self._column(key.start) + 2
        self._insert_lines(self._line_end(empty.end), block_lines(data, column))
        comments = re.findall(r"#[^\r\n]*", self.text[empty.start : empty.end])
        start = len(self.text[: empty.start].rstrip(" \t"))
        self._splice(start, empty.end, "".join(f" {comment}" for comment in comments))

    def _mark_empty(self, parent: Value) -> None:
        if not parent.style:
            sign = "[]" if isinstance(parent.data, list) else "{}"
            at = self._after(_COLON, parent.key.end) if parent.key else parent.start
            self._splice(at, at, f" {sign}")

    def _insert_flow(self, parent: Value, index: int | None, source: str) -> None:
        children = _children(parent)
        if index is not None and index < len(children):
            self._splice(children[index].start, children[index].start, f"{source}, ")
        else:
            self._splice(children[-1].end, children[-1].end, f", {source}")

    def _cut(self, parent: Value, child: Value) -> None:
        if not parent.style:
            self._splice(*self._lines_of(parent, child), "")
            return
        start, children = (child.key or child).start, _children(parent)
        if comma := _COMMA.match(self.text, child.end):
            end = comma.end() + self.text.startswith(" ", comma.end())
            self._splice(comma.end() - 1, end, "")
            self._splice(start, child.end, "")
            return
        self._splice(start, child.end, "")
        if len(children) > 1:
            end = self._after(_COMMA, children[-2].end)
            self._splice(end - 1, start if self.text[end:start] == " " else end, "")

    def _lines_of(self, parent: Value, child: Value) -> tuple[int, int]:
        if child.key:
            start = child.key.start
        else:
            items = _children(parent)
            index = items.index(child)
            start = self._dash_after(items[index - 1].end if index else parent.start)
        return self._line_start(start), self._line_end(child.end)

    def _slot(self, parent: Value, index: int) -> int:
        """Where a block list's item goes: above the comments that lead the next one."""
        if index:
            return self._line_end(_children(parent)[index - 1].end)
        return self._line_end(parent.key.end) if parent.key else self._line_start(parent.start)

    def _insert_lines(self, at: int, lines: list[str]) -> None:
        unended = at > 0 and self.text[at - 1] not in "\r\n"
        new = "".join(line + self._newline for line in lines)
        self._splice(at, at, self._newline * unended + new)

    def _splice(self, start: int, end: int, new: str) -> None:
        self.text = self.text[:start] + new + self.text[end:]

    def _after(self, sign: re.Pattern[str], index: int) -> int:
        if found := sign.match(self.text, index):
            return found.end()
        raise LookupError(sign)

    def _dash_after(self, index: int) -> int:
        return self._after(_DASH, index) - 1

    def _line_start(self, index: int) -> int:
        after_feed = self.text.rfind("\n", 0, index) + 1
        return max(after_feed, self.text.rfind("\r", after_feed, index) + 1)

    def _line_end(self, index: int) -> int:
        return self._after(_REST_OF_LINE, index)

    def _column(self, index: int) -> int:
        return index - self._line_start(index)


def _children(parent: Value) -> list[Value]:
    if isinstance(parent.data, dict):
        return list(parent.data.values())
    return parent.data if isinstance(parent.data, list) else []


def _as_read(data: Data) -> Any:
    if isinstance(data, dict):
        return {key: _as_read(child) for key, child in data.items()}
    if isinstance(data, list):
        return [_as_read(child) for child in data]
    return data if data is None or isinstance(data, str) else inline(data)
