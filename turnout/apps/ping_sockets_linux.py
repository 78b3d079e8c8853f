"""Finds the socket that sent an echo request. sock_diag does not list these."""

import contextlib
from pathlib import Path
from socket import IPPROTO_ICMP, IPPROTO_ICMPV6

from turnout.apps.process_model import Socket


def ping_socket(is_ipv6: bool, identifier: int) -> Socket | None:
    """A ping socket has the id as its port. A raw one has none, so it must be the only one."""
    suffix, protocol = ("6", IPPROTO_ICMPV6) if is_ipv6 else ("", IPPROTO_ICMP)
    found = _sockets(f"icmp{suffix}", identifier) or _sockets(f"raw{suffix}", protocol)
    return found[0] if len(found) == 1 else None


def _sockets(table: str, port: int) -> list[Socket]:
    with contextlib.suppress(OSError):
        rows = map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
        return [Socket(int(row[9]), int(row[7])) for row in rows if row[1].endswith(f":{port:04X}")]
    return []
