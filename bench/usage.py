"""What a process and its descendants use."""

import os
import time
from contextlib import suppress
from pathlib import Path


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the name."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def _family(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            children.setdefault(int(_status(pid)[1]), []).append(pid)
    family = [root]
    for pid in family:
        family += children.get(pid, ())
    return family


def cpu_seconds(root: int) -> float:
    total = 0.0
    for pid in _family(root):
        with suppress(OSError):
            total += time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) names it
            total += sum(map(int, _status(pid)[13:15])) / os.sysconf("SC_CLK_TCK")  # ended children
    return total


def megabytes(root: int, children: bool = True) -> float:
    pages = 0
    for pid in _family(root) if children else [root]:
        with suppress(OSError):
            pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))
