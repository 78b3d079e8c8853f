"""Normalises host names for comparison, and finds the site that a name belongs to."""

import re
from functools import cache
from typing import TYPE_CHECKING

from turnout.core.private import is_private_name

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList

MAX_NAME_LENGTH = 253
MAX_LABEL_LENGTH = 63
_MAX_TYPED_LENGTH = 1024  # Unicode mapping can shrink a name, but punycode takes quadratic time

_LABELS = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_STRAY = re.compile(r"[^a-z0-9_.-]")


def normalise_name(text: str) -> str:
    """Lower-case punycode with no trailing dot. Raises `ValueError` with the cause."""
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    if len(name) <= MAX_NAME_LENGTH and _LABELS.fullmatch(name):
        return name
    raise ValueError(_fault(name))


def _to_ascii(text: str) -> str:
    import idna

    if len(text) > _MAX_TYPED_LENGTH:
        raise ValueError(f"a name has at most {MAX_NAME_LENGTH} characters")
    try:
        mapped = idna.uts46_remap(text, std3_rules=False)
    except idna.IDNAError:
        raise ValueError("the name has a character that no host name may have") from None
    # Not idna.encode, which refuses underscores and the symbols that browsers accept.
    return ".".join(
        label if label.isascii() else "xn--" + label.encode("punycode").decode()
        for label in mapped.split(".")
    )


def _fault(name: str) -> str:
    if not name:
        return "the name is empty"
    if stray := _STRAY.search(name):
        return f"a name cannot contain {stray[0]!r}"
    if len(name) > MAX_NAME_LENGTH:
        return f"a name has at most {MAX_NAME_LENGTH} characters"
    if "" in name.split("."):
        return "the name has an empty label (a stray dot)"
    return f"a label has at most {MAX_LABEL_LENGTH} characters"


def registrable(name: str) -> str | None:
    """The part that one owner holds. None for a private or reverse name, or a public suffix."""
    if is_private_name(name) or name.endswith(".arpa"):
        return None
    return _public_suffixes().privatesuffix(name)


@cache
def _public_suffixes() -> "PublicSuffixList":
    from publicsuffixlist import PublicSuffixList  # on first use, since most commands have none

    return PublicSuffixList()
