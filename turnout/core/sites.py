"""Which site a name belongs to."""

from turnout.core.private import is_private_name

# Under a country's code, these usually stand where `com` does elsewhere.
_SECOND_LEVELS = frozenset(
    {"ac", "co", "com", "edu", "go", "gob", "gouv", "gov", "mil", "ne", "net", "or", "org"}
)


def registrable(name: str) -> str | None:
    """A guess at the part that someone registered; None for a private or reverse name."""
    if is_private_name(name) or name.endswith(".arpa"):
        return None
    labels = name.split(".")
    length = 3 if len(labels[-1]) == 2 and labels[-2] in _SECOND_LEVELS else 2
    return ".".join(labels[-length:]) if len(labels) >= length else None
