"""Who made a network card, by the first half of its MAC."""

import functools
import mmap

from turnout.core.text import printable

_ENTRY = b"\n%b     (base 16)"


def is_random(mac: str) -> bool:
    """Whether the device made it up, as phones do for privacy. No vendor is behind those."""
    return bool(int(mac[:2], 16) & 2)


def vendor_of(mac: str) -> str | None:
    """It blocks."""
    return None if is_random(mac) else _registered(mac[:8].replace(":", "").upper())


@functools.lru_cache(maxsize=1024)
def _registered(prefix: str) -> str | None:
    from importlib.metadata import distribution

    # Searched in place, since importing netaddr would keep its whole index in memory.
    path = str(distribution("netaddr").locate_file("netaddr/eui/oui.txt"))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        if (at := text.find(entry := _ENTRY % prefix.encode())) < 0:
            return None
        text.seek(at + len(entry))
        return printable(text.readline().decode(errors="replace").strip())
