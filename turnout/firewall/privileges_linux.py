"""Which of the capabilities that the gateway needs this process has."""

import re
from pathlib import Path

from turnout.core.errors import Failure

_NEEDED = {"CAP_NET_ADMIN": 12, "CAP_NET_RAW": 13}


def missing_capabilities() -> list[str]:
    found = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    held = int(found[1], 16) if found else 0
    return [name for name, bit in _NEEDED.items() if not held >> bit & 1]


def require_privileges(purpose: str) -> None:
    if missing := missing_capabilities():
        raise Failure(f"{purpose} needs root: {' and '.join(missing)} missing. Run it with sudo")
