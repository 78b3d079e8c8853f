"""Which site a name belongs to."""

from functools import cache
from typing import TYPE_CHECKING

from turnout.core.private import is_private_name

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList


def registrable(name: str) -> str | None:
    """The part that one owner holds. None for a private or reverse name, or a public suffix."""
    if is_private_name(name) or name.endswith(".arpa"):
        return None
    return _public_suffixes().privatesuffix(name)


@cache
def _public_suffixes() -> "PublicSuffixList":
    from publicsuffixlist import PublicSuffixList  # on first use, since most commands have none

    return PublicSuffixList()
