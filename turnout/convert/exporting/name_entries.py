"""Lists of (kind, name) entries: their intersection, and their spelling for an engine.

Besides a rule's kinds there are `any`, for every name, and `single`, for those of one label.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Final

from turnout.convert.exporting.formulas import Inexpressible
from turnout.core.regexes import compile_regex

Entry = tuple[str, str]

MAX_PATTERNS: Final = 2000  # an engine tries them one by one

_INDEXED = ("suffix", "sub", "full")
_REGEX_TOKEN = re.compile(r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|.", re.S)


def spelled(entries: Sequence[Entry], dotted: bool) -> Iterator[Entry]:
    """In a rule's kinds. With `dotted`, a name also matches with a trailing dot."""
    for kind, value in entries:
        if kind in _INDEXED:
            yield kind, value
            if dotted:
                yield kind, f"{value}."
        elif kind == "keyword":
            ends_label = dotted and value.endswith(".")
            yield ("regexp", f"{re.escape(value)}.") if ends_label else (kind, value)
        else:
            tokens = _REGEX_TOKEN.findall({"any": ".", "single": "^[^.]+$"}.get(kind, value))
            yield "regexp", "".join(r"\.?$" if dotted and t in ("$", r"\z") else t for t in tokens)


def common_names(left: Sequence[Entry], right: Sequence[Entry]) -> tuple[Entry, ...]:
    """Entries for exactly the names that both lists hold."""
    if ("any", "") in left or ("any", "") in right:
        return tuple(right if ("any", "") in left else left)
    found: list[Entry] = []
    rests: list[list[Entry]] = []
    for ours, theirs in ((left, right), (right, left)):
        index, patterns = set(theirs), [each for each in theirs if each[0] not in _INDEXED]
        rests.append([])
        for entry in ours:
            (found if _is_covered(entry, index, patterns) else rests[-1]).append(entry)
    made = 0
    for ours, theirs in (rests, rests[::-1]):
        for pattern in (each for each in ours if each[0] not in _INDEXED):
            for other in theirs:
                if other[0] in _INDEXED or pattern < other:
                    found += (shared := _overlap(pattern, other))
                    made += len(shared)
            if made > MAX_PATTERNS:
                raise Inexpressible(
                    f"combining these names takes over {MAX_PATTERNS} regular expressions",
                    "drop the `not` or the keyword, or export to sing-box",
                )
    return tuple(dict.fromkeys(found))


def names_without(entries: Sequence[Entry], taken: Sequence[Entry]) -> Iterator[Entry]:
    """Entries for the names that `taken` lacks. A pattern takes only entries that it covers."""
    index, patterns = set(taken), [each for each in taken if each[0] not in _INDEXED]
    labels_below: dict[str, set[str]] = {}
    for kind, name in taken:
        while kind in _INDEXED and name:
            label, _, name = name.partition(".")
            labels_below.setdefault(name, set()).add(label)
    pending = list(entries)
    while pending:
        kind, name = entry = pending.pop()
        if _is_covered(entry, index, patterns):
            continue
        if kind == "suffix":
            pending += [("full", name), ("sub", name)]
        elif kind == "sub" and (labels := sorted(labels_below.get(name, ()))):
            yield "regexp", rf"(?:^|\.){_other_label(labels)}\.{re.escape(name)}$"
            pending += (("suffix", f"{label}.{name}") for label in labels)
        else:
            yield entry


def _other_label(labels: Sequence[str]) -> str:
    """A pattern for any label but these, without the look-ahead that RE2 lacks."""
    firsts = sorted({label[0] for label in labels if label})
    options = [f"[^.{re.escape(''.join(firsts))}][^.]*"]
    options += (c + _other_label([each[1:] for each in labels if each[:1] == c]) for c in firsts)
    return f"(?:{'|'.join(options)})" + "?" * ("" not in labels)


def _is_covered(entry: Entry, index: set[Entry], patterns: Sequence[Entry]) -> bool:
    kind, name = entry
    if entry in index:
        return True
    if kind in ("regexp", "single"):
        return False
    if any(each == "keyword" and word in name for each, word in patterns):
        return True
    if kind == "keyword":
        return False
    if ("suffix", name) in index or (kind == "full" and any(_holds(p, name) for p in patterns)):
        return True
    while name := name.partition(".")[2]:
        if ("suffix", name) in index or ("sub", name) in index:
            return True
    return False


def _holds(pattern: Entry, name: str) -> bool:
    kind, value = pattern
    if kind == "regexp":
        return bool(compile_regex(value).search(name))
    return "." not in name if kind == "single" else value in name


def _overlap(pattern: Entry, other: Entry) -> list[Entry]:
    """For two entries of which neither covers the other. Two patterns come in sorted order."""
    (kind, value), (other_kind, name) = pattern, other
    if other_kind == "full":
        return []
    apex = [("full", name)] if other_kind == "suffix" and _holds(pattern, name) else []
    if kind == "single":
        return apex
    if "regexp" in (kind, other_kind):
        raise Inexpressible(
            "Xray has neither `not` nor `and` for names, and here one would have to be combined "
            "with a regular expression or a keyword",
            "use suffixes, or put the exception in a rule of its own above, or export to sing-box",
        )
    if other_kind == "single":
        return [] if "." in value else [("regexp", f"^[^.]*{re.escape(value)}[^.]*$")]
    if other_kind == "keyword":
        return [("regexp", "|".join([*_in_order(value, name), *_in_order(name, value)]))]
    if value in f".{name}":
        return [("sub", name)]
    return [("regexp", "|".join(f"{each}$" for each in _in_order(value, f".{name}")))]


def _in_order(first: str, second: str) -> Iterator[str]:
    yield f"{re.escape(first)}.*{re.escape(second)}"
    for size in range(1, min(len(first), len(second)) + 1):
        if first.endswith(second[:size]):
            yield re.escape(first + second[size:])
