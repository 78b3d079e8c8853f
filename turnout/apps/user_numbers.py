"""Numbers for users, on systems that give them only names."""

import zlib


def number_of(user: str) -> int:
    """Neither case nor a leading `DOMAIN\\` counts."""
    return zlib.crc32(user.rpartition("\\")[2].casefold().encode(errors="replace"))
