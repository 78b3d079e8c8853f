"""Splits command lines into words. Nothing is evaluated."""

import re
from collections.abc import Mapping

from turnout.apps.discovery.scan import Broken

MAX_LINE = 8192

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"])+|(['"])""", re.DOTALL)
_SHELL_TOKEN = re.compile(
    rf"""\#[^\n]*|(?:\d*|&)[<>]+&?\s*[^\s;&|]+|(?P<operator>&&|\|\||[;&|\n()])"""
    rf"""|(?P<word>(?:{_QUOTED}|\$\([^()]*\)|`[^`]*`|[^\s'";&|()<>])+)""",
    re.DOTALL,
)
_QUOTING = re.compile(_QUOTED, re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r"""\\([\\"$`])""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


def split(line: str) -> list[str]:
    """A desktop entry's command. Single quotes are outside the specification, but in use."""
    if len(line) > MAX_LINE:
        raise Broken(f"the command is longer than {MAX_LINE} characters")
    words = []
    for match in _WORD.finditer(line):
        if match[1]:
            raise Broken("a quote is not closed")
        words.append(_QUOTING.sub(_unquoted, match[0]))
    return words


def commands(script: str) -> list[tuple[str, list[str]]]:
    """Each simple command of a shell line, with the operator that stands before it."""
    found: list[tuple[str, list[str]]] = [("", [])]
    for token in _SHELL_TOKEN.finditer(script[:MAX_LINE]):
        if token["operator"]:
            found.append((token["operator"], []))
        elif token["word"]:
            found[-1][1].append(_QUOTING.sub(_unquoted, token["word"]))
    return [command for command in found if command[1]]


def expand(word: str, variables: Mapping[str, str]) -> str:
    """An unknown variable stays as it is written."""
    if word.startswith("~/"):
        word = "$HOME" + word[1:]
    return _VARIABLE.sub(lambda name: variables.get(name[1] or name[2], name[0]), word)[:MAX_LINE]


def _unquoted(match: re.Match[str]) -> str:
    text = match[0]
    if text[0] == "\\":
        return text[1].strip("\n")
    return text[1:-1] if text[0] == "'" else _ESCAPE_IN_QUOTES.sub(r"\1", text[1:-1])
