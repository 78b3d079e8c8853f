"""Decodes outside text, and keeps it from acting on a terminal or forging a log line."""

import json
import unicodedata

# Accents, and the letters whose accent Unicode does not split off.
_BARE = dict.fromkeys(range(0x300, 0x370), "") | str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"}
)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Reads UTF-8, UTF-16 or UTF-32, and drops the byte order mark if there is one."""
    return data.decode(json.detect_encoding(data), errors)


def folded(text: str) -> str:
    """Without case and accents, for searching."""
    return unicodedata.normalize("NFKD", text).casefold().translate(_BARE)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    # No codec: one is loaded on first use, which fails just when a shortage has to be logged.
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
