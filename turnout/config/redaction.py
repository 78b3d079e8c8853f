"""Replaces a configuration's secrets with placeholders, and puts them back after an edit.

A value is hidden unless its key is known to hold no secret, so a misspelt key hides more, not less.
A secret goes back only as a whole value, only where it is used as it was before, and only if it
would be hidden there again. Otherwise an editor could move it into a rule, or onto the end of a URL
of their own, and read it there.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from turnout.config.errors import ConfigError
from turnout.config.scalars import (
    KNOWN_KEYS,
    NAMED_SECTIONS,
    PLAIN_KEYS,
    Scalar,
    find_scalars,
    scalars_of,
)
from turnout.config.tree import line_at, parse_tree

Span = tuple[int, int]

_PLACEHOLDER = re.compile(r"<secret [\w.-]{1,700}>")
_COMMENT = "comment"
_OPEN_ROLE = "nodes"  # a link is never reported, and is sent to nobody but its own server
_MISPLACED = "cannot be used here: leave it as it was, type the value in its place, or use sudo"

_SERVER_WITHOUT_PATH = re.compile(r"(?:udp|tcp|tls|https)://[^/@?\s]*(?:/dns-query)?")
_BROKEN_URL = re.compile(r"(?i)^https?[^\w.-]++\w|:\W?/\W?/")
_NODE_FILE = re.compile(r"[\w ./~\\-]{1,200}\.conf")
_BETWEEN_VALUES = re.compile(r"(#[^\r\n]*)|[^\s,\[\]{}]+")
_SYNTAX = re.compile(r"""[-:?"'<.~]+|null|Null|NULL|!!\w+|\*[\w-]+|%YAML|1\.[12]""")
_USERS_BLOCK = re.compile(r"\busers? ?:.*(?:\n[ \t#]{2}.*)*")
_COMMENTED_ENTRY = re.compile(
    r"""[#\s-]*+([^\s:]++):\s*+(["']?)((?:\S|\s++(?=[^#]))+?)\2(?:\s++#.*)?$"""
)
_SECRETS_IN_COMMENTS = (
    re.compile(r"""(?<=["'])(\w{1,20}://(?!\.\.\.)[^"']+)"""),
    re.compile(r"""(?<![\w"'])(\w{1,20}://(?!\.\.\.)(?:\S|\s++(?=[^#]))++)"""),
    re.compile(r"(?i)(?:password|passphrase|secret|token|key)(?: ?[:=]| is )\s*+(.*\S)"),
    re.compile(r"(?<!\S)([^\s:]++:[^\s@]++@\S+)"),
    re.compile(r"(?<![\w+/=-])((?=[\w+/=-]{20})[A-Za-z_+/=-]*+\d[\w+/=-]*)"),  # a key or a UUID
)


@dataclass(slots=True)
class _Secret:
    name: str
    roles: set[str]
    value: str | None = field(default=None, repr=False)  # as YAML reads it, where that is known


class Redacted:
    """`text` is the configuration with a placeholder for each secret, named after its key."""

    def __init__(self, original: str, path: Path) -> None:
        self._path = path
        self._secrets: dict[str, tuple[str, _Secret]] = {}
        pieces, position, uses = [], 0, Counter[str]()
        for (start, end), secret in _find_secrets(original).items():
            uses[secret.name] += 1
            while (placeholder := _placeholder(secret.name, uses[secret.name])) in self._secrets:
                uses[secret.name] += 1
            self._secrets[placeholder] = original[start:end], secret
            pieces += [original[position:start], placeholder]
            position = end
        self.text = "".join(pieces) + original[position:]

    def restore(self, edited: str) -> str:
        """`edited` with the secrets back. Its errors hold no secret."""
        scalars = list(scalars_of(parse_tree(edited, self._path), edited))
        meant = [self._meaning(scalar, edited) for scalar in scalars]
        pieces, position, length = [], 0, 0
        placed: dict[Span, re.Match[str]] = {}
        for found in _PLACEHOLDER.finditer(edited):
            if found[0] in self._secrets:
                written = self._secrets[found[0]][0]
                pieces += [edited[position : found.start()], written]
                length += found.start() - position + len(written)
                placed[length - len(written), length], position = found, found.end()
        restored = "".join(pieces) + edited[position:]
        now, is_valid = find_scalars(restored)
        hidden = _find_secrets(restored)
        for span, found in placed.items():
            if span not in hidden:  # exactly, or a comment could join it to other text
                raise self._refusal(edited, found.start(), f"{found[0]} {_MISPLACED}")
        if not is_valid or len(now) != len(meant) or any(map(_differs, now, meant)):
            cause = "a secret no longer reads the same: put back the quotes around its placeholder"
            raise ConfigError.at(self._path, None, cause)
        return restored

    def _meaning(self, scalar: Scalar, edited: str) -> str | None:
        """The value that it must have once restored. None if that is not known."""
        if not (found := _PLACEHOLDER.search(scalar.text)):
            return scalar.text
        if found[0] not in self._secrets:
            cause = f"{found[0]} stands for nothing in the file: type the value in its place"
            raise self._refusal(edited, scalar.start, cause)
        secret = self._secrets[found[0]][1]
        if found[0] != scalar.text or _role(scalar) not in (*secret.roles, _OPEN_ROLE):
            raise self._refusal(edited, scalar.start, f"{found[0]} {_MISPLACED}")
        if "\ufffd" in self._secrets[found[0]][0]:
            cause = f"{found[0]} is not valid text in the file: type the value in its place"
            raise self._refusal(edited, scalar.start, cause)
        return secret.value

    def _refusal(self, edited: str, index: int, cause: str) -> ConfigError:
        return ConfigError.at(self._path, line_at(edited, index), cause)


def _placeholder(name: str, number: int) -> str:
    return f"<secret {name}>" if number == 1 else f"<secret {name}-{number}>"


def _differs(scalar: Scalar, meant: str | None) -> bool:
    return meant not in (None, scalar.text)


def _is_within(span: Span, ordered: list[Span]) -> bool:
    index = bisect_right(ordered, span[0], key=lambda each: each[0])
    return index > 0 and ordered[index - 1][1] >= span[1]


def _find_secrets(text: str) -> dict[Span, _Secret]:
    """In the order of the text, and none overlapping."""
    scalars, is_valid = find_scalars(text)
    secrets: dict[Span, _Secret] = {}
    for scalar in scalars:
        if scalar.start < scalar.end and _is_secret(scalar):
            name, value = ".".join(scalar.keys) or "text", scalar.text if is_valid else None
            secret = secrets.setdefault((scalar.start, scalar.end), _Secret(name, set(), value))
            secret.roles.add(_role(scalar))
    users = [found.span() for found in _USERS_BLOCK.finditer(text)]
    aliases = set(re.findall(r"\*([\w-]+)", text))
    position = 0
    for start, end in [*sorted({(each.start, each.end) for each in scalars}), (len(text),) * 2]:
        for word in _BETWEEN_VALUES.finditer(text, position, start):
            if word[1]:
                spans = list(_comment_secrets(word, _is_within((word.start(),) * 2, users)))
            else:  # such as a password that YAML took for an anchor
                is_anchor = word[0].startswith("&") and word[0][1:] in aliases
                spans = [] if is_anchor or _SYNTAX.fullmatch(word[0]) else [word.span()]
            secrets |= {span: _Secret(_COMMENT, set()) for span in spans}
        position = max(position, end)
    return dict(sorted(secrets.items()))


def _comment_secrets(comment: re.Match[str], among_users: bool) -> Iterator[Span]:
    """Links, what looks like a key or a password, and entries that were commented out."""
    text = comment[0].rstrip()
    spans = [found.span(1) for each in _SECRETS_IN_COMMENTS for found in each.finditer(text)]
    if entry := _COMMENTED_ENTRY.match(text):
        is_value = entry[2] or (" " not in entry[3] and entry[1] not in KNOWN_KEYS)
        if among_users or (is_value and not entry[3].startswith("//")):
            spans.append(entry.span(3))
    elif among_users and text[1:].isprintable() and text[1:] and " " not in text:
        spans.append((1, len(text)))  # a password that starts with #
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    for start, end in merged:
        yield comment.start() + start, comment.start() + end


def _is_secret(scalar: Scalar) -> bool:
    keys, text = scalar.keys, scalar.text
    section = keys[0] if keys else ""
    below = keys[2:] if section in NAMED_SECTIONS else keys
    if "://" in text:
        return not (section == "dns" and _SERVER_WITHOUT_PATH.fullmatch(text))
    if "rules" not in below and _BROKEN_URL.search(text):
        return True
    if scalar.is_key:
        return "rules" not in below and bool(re.search("[:@=]", text))
    if "users" in below and below[-2:] != ("rules", "users"):
        return keys != ("control", "users")
    if re.search(r":\s", text) and "rules" not in below:  # an open quote took in other entries
        return True
    if len(keys) == 2 and section in NAMED_SECTIONS:
        return section == "subscriptions" or (section == "nodes" and not _NODE_FILE.fullmatch(text))
    is_plain = bool(below) and (below[-1] in PLAIN_KEYS or "rules" in below)
    return not (is_plain or keys[:2] == ("dns", "names") or keys[::2] == ("groups", "nodes"))


def _role(scalar: Scalar) -> str:
    """What a value there is used for. Renaming a node or a list leaves that the same."""
    keys = scalar.keys
    if len(keys) > 1 and keys[0] in NAMED_SECTIONS:
        keys = (keys[0], *(() if keys[2:] == ("url",) and keys[0] != "groups" else keys[2:]))
    elif keys[:2] in (("dns", "direct"), ("dns", "tunnel"), ("dns", "names")):
        keys = ("dns", "servers")
    return ".".join(keys) + (" key" if scalar.is_key else "")
