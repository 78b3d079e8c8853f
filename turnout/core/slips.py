"""Catches rules that are valid but not what a person meant to type. Files are not held to this."""

import re
from contextlib import suppress

from turnout.core.grammar import MAX_RULE_LENGTH, RuleError, parse_rule, split_rule
from turnout.core.names import registrable
from turnout.core.rules import RESERVED_WORDS, NameIs, OwnerIs, parts_of

# Endings that people do route as a whole, besides those of countries.
_ENDINGS = frozenset(
    {"com", "net", "org", "edu", "gov", "mil", "int", "info", "biz", "arpa", "onion", "i2p"}
    | {"localhost", "localdomain", "local", "lan", "home", "corp", "internal", "test", "example"}
)
_PROGRAM = re.compile(r"(app|process):([^\"'].*)", re.I)
_BARE_WORD = re.compile(r"[\w-]*[^\W\d][\w-]*")
# The rest of a program's name or path: no condition, and no site.
_NAME_PART = re.compile(r"[^.:\"']+(/.*)?|[^:\"']+\.(exe|app|appimage)(/.*)?|[^:]*\\.*", re.I)


def refuse_slips(text: str) -> None:
    """Raises RuleError, with the spelling that was probably meant."""
    words = split_rule(text[:MAX_RULE_LENGTH])
    words = words[: next((at for at, w in enumerate(words) if w in ("->", "→")), len(words))]
    for at, word in enumerate(words):
        if at and words[at - 1].endswith(":"):  # the value of a prefix
            if words[at - 1].lower() not in ("app:", "process:"):
                continue
            word = words[at - 1] + word
        if program := _PROGRAM.fullmatch(word):
            _refuse_split_name(program[1].lower(), program[2], words[at + 1 :])
        elif _BARE_WORD.fullmatch(word) and not _is_meant_bare(word):
            name = word.lower()
            raise RuleError(
                f"'{word[:80]}' is not a site's full name: write it like {name[:80]}.com, or "
                f"keyword:{name[:80]} for any name with that in it, app:{word[:80]} for an app, "
                f"or domain:{name[:80]} for a local name or a top-level domain"
            )


def hints_for(text: str) -> list[str]:
    """What a rule leaves out that its author may expect it to cover."""
    hints = []
    with suppress(RuleError):
        for part in parts_of(parse_rule(text).condition):
            if isinstance(part, NameIs) and part.kind == "suffix":
                first, _, rest = part.value.partition(".")
                if re.fullmatch(r"www\d*|m", first) and rest and registrable(rest):
                    hints.append(
                        f"{part.value} leaves out the rest of the site: write {rest} for all of it"
                    )
    return hints


def _refuse_split_name(kind: str, start: str, following: list[str]) -> None:
    pieces = [start]
    for word in following:
        if word.lower() in (*RESERVED_WORDS, "localhost") or not _NAME_PART.fullmatch(word):
            break
        pieces.append(word)
    if len(pieces) > 1 and not (len(pieces) == 2 and _is_ending(pieces[1])):
        whole = OwnerIs(f"{kind}:{' '.join(pieces)[:200]}")
        raise RuleError(f"a name with a space in it needs quotes: write {whole}")


def _is_meant_bare(word: str) -> bool:
    return word.lower() in RESERVED_WORDS or _is_ending(word.lower())


def _is_ending(word: str) -> bool:
    is_country = len(word) == 2 and word.isalpha() and word.islower()
    return is_country or word in _ENDINGS or word.startswith("xn--")
