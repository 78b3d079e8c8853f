"""Finds a kill switch that is closed although the daemon that closed it has gone.

It asks the kernel by netlink, since a daemon with no firewall should not load libnftables.
"""

import os
import socket
import struct
import sys
from pathlib import Path
from typing import Literal

from turnout.firewall.policy import LIVE_TABLE, PERSISTENT_TABLE
from turnout.storage.paths import SYSTEM_STATE

_OPEN_IT = "`sudo turnout down` opens the network"
WARNINGS = {
    "closed": f"an earlier Turnout left its kill switch closed, and it still blocks; {_OPEN_IT}",
    "possible": (
        "an earlier Turnout did not put the network back, so its kill switch may still block; "
        f"`sudo turnout doctor` can tell, and {_OPEN_IT}"
    ),
}

_NEW_RULE, _GET_RULE = 0x0A06, 0x0A07
_ERROR, _DUMP, _INET = 2, 0x300, 1
_RULE_TABLE, _RULE_CHAIN = 1, 2
_TUN = "turnout0"  # a daemon that still runs holds it
_HEADER = struct.Struct("=IHHII")


def leftover_guard(state: Path) -> Literal["closed", "possible"] | None:
    """`possible` is all that can be told without CAP_NET_ADMIN."""
    if sys.platform != "linux":
        return None
    from turnout.firewall.sysctl_linux import journal_copy

    try:
        is_closed = _has_rules(PERSISTENT_TABLE, "guard") and not _has_rules(LIVE_TABLE, "guard")
    except PermissionError:
        # Whoever puts the network back removes the undo journal.
        journals = journal_copy(), state / "undo.json", SYSTEM_STATE / "undo.json"
        is_left = any(map(os.path.exists, filter(None, journals)))
        return "possible" if is_left and not _has_link(_TUN) else None
    except OSError:  # such as a kernel without netfilter
        return None
    return "closed" if is_closed else None


def _has_rules(table: str, chain: str) -> bool:
    from turnout.firewall.netlink import REQUEST, attribute, netfilter_socket

    body = bytes([_INET, 0, 0, 0]) + attribute(_RULE_TABLE, f"{table}\0".encode())
    body += attribute(_RULE_CHAIN, f"{chain}\0".encode())
    with netfilter_socket() as channel:
        channel.send(
            _HEADER.pack(_HEADER.size + len(body), _GET_RULE, REQUEST | _DUMP, 1, 0) + body
        )
        reply = channel.recv(4096, socket.MSG_DONTWAIT)  # the kernel has answered by now
    kind = _HEADER.unpack_from(reply)[1]
    if kind == _ERROR:
        code = -struct.unpack_from("=i", reply, _HEADER.size)[0]
        raise OSError(code, os.strerror(code))
    return bool(kind == _NEW_RULE)


def _has_link(name: str) -> bool:
    try:
        return bool(socket.if_nametoindex(name))
    except OSError:
        return False
