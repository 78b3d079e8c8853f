"""YAML as a tree that knows where each value stands in the text.

Scalars stay text. The schema decides what they mean, so `0123`, `no` and `1:30` are never
guessed at.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from turnout.config.errors import ConfigError, Problem

MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # counted with aliases expanded

LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CLOSINGS = (yaml.SequenceEndEvent, yaml.MappingEndEvent)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "bool", "null", "seq", "map")}
_UNPRINTABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_QUOTE_STAR = 'YAML reads a leading * as an alias: put the value in quotes, as in "*.example.com"'


@dataclass(slots=True, eq=False, repr=False)
class Value:
    data: "str | list[Value] | dict[str, Value]"
    line: int
    start: int
    end: int
    style: str = ""  # a scalar's quote or block indicator; "flow" for [] and {}
    key: "Value | None" = None
    first_key: int = 0  # where a mapping's first key starts
    size: int = 1
    depth: int = 0

    @property
    def null(self) -> bool:
        return isinstance(self.data, str) and not self.style and self.data in _NULLS

    @property
    def key_line(self) -> int:
        return (self.key or self).line

    def plain(self) -> Any:
        """As dicts, lists, text and None."""
        if isinstance(self.data, dict):
            return {key: child.plain() for key, child in self.data.items()}
        if isinstance(self.data, list):
            return [child.plain() for child in self.data]
        return None if self.null else self.data


def parse_tree(text: str, path: Path) -> Value:
    if found := _UNPRINTABLE.search(text):
        cause = f"the control character U+{ord(found[0]):04X} is not allowed"
        raise ConfigError.at(path, line_at(text, found.start()), cause)
    builder = _Builder(text, path)
    try:
        root = builder.document()
    except yaml.MarkedYAMLError as error:
        raise ConfigError.at(path, *_explain(error, text)) from None
    if builder.duplicates:
        raise ConfigError.listing(builder.duplicates)
    return root


def line_at(text: str, index: int) -> int:
    return len(LINE_BREAK.findall(text, 0, index)) + 1


class _Builder:
    def __init__(self, text: str, path: Path) -> None:
        self._text = text
        self._path = path
        self._next: Any = _Loader(text).get_event
        self._anchors: dict[str, Value] = {}
        self._count = 0
        self.duplicates: list[Problem] = []

    def document(self) -> Value:
        self._next()
        if isinstance(self._next(), yaml.StreamEndEvent):
            return Value("", 1, len(self._text), len(self._text))
        root = self._value(self._next(), 0)
        self._next()
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if not self._value(self._next(), 0).null:
                cause = "a second YAML document starts here; remove the ---"
                raise ConfigError.at(self._path, event.start_mark.line + 1, cause)
            self._next()
        return root

    def _value(self, event: Any, depth: int) -> Value:
        line, start, end = event.start_mark.line + 1, event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ConfigError.at(self._path, line, _QUOTE_STAR)
            value = replace(self._anchors[event.anchor], start=start, end=end, key=None)
            self._admit(value, depth)
            return value
        if event.tag is not None and event.tag not in _CORE_TAGS:
            cause = "YAML reads a leading ! as a tag: put the value in quotes (to negate, use not)"
            raise ConfigError.at(self._path, line, cause)
        value = Value("", line, start, end)
        self._admit(value, depth)
        if isinstance(event, yaml.ScalarEvent):
            value.data, value.style = event.value, event.style or ""
            if value.style in ("|", ">"):
                value.end = start + len(self._text[start:end].rstrip())
        else:
            self._fill(value, event, depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _admit(self, value: Value, depth: int) -> None:
        self._count += value.size
        if self._count > MAX_VALUES:
            cause = f"more than {MAX_VALUES:,} values, counting what aliases repeat"
            raise ConfigError.at(self._path, line_at(self._text, value.start), cause)
        if depth + value.depth > MAX_DEPTH:
            raise ConfigError.at(self._path, value.line, f"nested more than {MAX_DEPTH} deep")

    def _fill(self, value: Value, opening: Any, depth: int) -> None:
        count_before = self._count
        children = []
        while type(event := self._next()) not in _CLOSINGS:
            children.append(self._value(event, depth + 1))
        value.size += self._count - count_before
        value.depth = 1 + max((child.depth for child in children), default=0)
        value.style = "flow" if opening.flow_style else ""
        bracketed = value.style and self._text[value.end - 1] in "[{"
        value.end = event.end_mark.index if bracketed or not children else children[-1].end
        if isinstance(opening, yaml.SequenceStartEvent):
            value.data = children
        else:
            value.data = self._entries(children)
            value.first_key = children[0].start if children else value.start

    def _entries(self, children: list[Value]) -> dict[str, Value]:
        entries: dict[str, Value] = {}
        for key, child in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.data, str):
                raise ConfigError.at(self._path, key.line, "a key must be text; put it in quotes")
            child.key = key
            if (first := entries.setdefault(key.data, child)) is not child:
                name = show_key(key.data)
                cause = f"duplicate key {name}, first given on line {first.key_line}"
                self.duplicates.append(Problem(self._path, key.line, cause))
        if merged := entries.pop("<<", None):
            for source in merged.data if isinstance(merged.data, list) else [merged]:
                if not isinstance(source.data, dict):
                    raise ConfigError.at(self._path, merged.key_line, "<< merges only mappings")
                entries = entries | {k: v for k, v in source.data.items() if k not in entries}
        return entries


def show_key(key: str) -> str:
    """A key for a message. A slip can turn a link or `name:password` into a key."""
    harmless = re.split("[:@=]", key, maxsplit=1)[0][:60]
    return f"'{harmless}'" if harmless == key else f"'{harmless}...'"


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """The line and cause of a syntax error, without the source, which may hold a secret."""
    problem, context = error.problem or "", error.context or ""
    mark = error.problem_mark
    if mark is None or (error.context_mark and "scanning" in context and "tab" not in problem):
        mark = error.context_mark
    if mark is None:
        return 1, f"not valid YAML: {problem}"
    lines = LINE_BREAK.split(text.rstrip())
    line = min(mark.line + 1, len(lines))
    source, at_fault = lines[line - 1], text[mark.index : mark.index + 1]
    if re.match(r"[ -]*\t", source) or at_fault == "\t":
        return line, "YAML does not allow a tab here: indent with spaces"
    if source.startswith("```"):
        return line, "remove the ``` lines that were pasted with the text"
    # The parser stumbles on the next line that holds anything.
    earlier = (n for n in range(line - 1, 0, -1) if lines[n - 1].partition("#")[0].strip())
    for number in (next(earlier, line), line):
        if re.match("[^#]*(?::|^ *-?)\xa0", lines[number - 1]):
            return number, "this line has a no-break space: type an ordinary one"
    if "alias" in context:
        return line, _QUOTE_STAR
    if "escape" in problem or "hexdecimal" in problem:
        return line, "a backslash is an escape inside double quotes: use single quotes"
    if "quoted scalar" in context:
        return line, "the quote that opens here is never closed"
    if "flow" in context and error.context_mark:
        line = min(error.context_mark.line + 1, line)
        return line, "the [ or { here is not closed, or a value in it needs a comma or quotes"
    advice = "check the indentation, and quote a value that holds ': ' or starts with a symbol"
    return line, f"not valid YAML ({problem}): {advice}"
