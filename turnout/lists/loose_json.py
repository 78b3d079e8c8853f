"""JSON with comments and trailing commas, as engines read it. Lines keep their numbers."""

import re

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)


def as_strict_json(text: str) -> str:
    return _LAST_COMMA.sub(lambda found: found[1] or "", without_comments(text))
