"""Writes values as YAML, in quotes only where a reader could take them for something else."""

import re
from typing import TypeAlias

import yaml
from yaml.resolver import Resolver

Data: TypeAlias = "str | int | bool | list[Data] | dict[str, Data] | None"

_PLAIN = re.compile(r"(?!.*(?:: | #|:$| $))[\w/].*")
_FLOW_SIGNS = re.compile(r"[,\[\]{}?:]")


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
