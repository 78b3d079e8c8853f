"""Tells whether the forwarders on this machine can be given stand-in addresses."""

import logging
import sys
import time
from ipaddress import ip_address
from pathlib import Path
from typing import Final

log = logging.getLogger(__name__)

LOOK_SECONDS: Final = 2.0
DISTRUST_SECONDS: Final = 3600
# They answer containers or a mesh network, from sockets that this machine does not list.
_FOR_OTHERS = frozenset({"dockerd", "aardvark-dns", "tailscaled"})
_SOCKET_LISTS = (Path("/proc/net/udp"), Path("/proc/net/udp6"))


class Forwarders:
    def __init__(self) -> None:
        self._is_open, self._known_until = False, 0.0
        self._distrusted_until = 0.0

    def takes_stand_ins(self, program: str) -> bool:
        return time.monotonic() >= self._distrusted_until and not self._may_serve_others(program)

    def note_stand_in_returned(self) -> None:
        """The daemon's own upstream has kept one past its TTL, which hides the real address."""
        if time.monotonic() >= self._distrusted_until:
            log.warning(
                "a DNS server answered with a stand-in address: for an hour, names whose asker is "
                "hidden are asked through the tunnel. Name another server in dns.direct"
            )
        self._distrusted_until = time.monotonic() + DISTRUST_SECONDS

    def _may_serve_others(self, program: str) -> bool:
        """Other hosts' flows may never come to this gateway."""
        if program in _FOR_OTHERS:
            return True
        if sys.platform == "linux" and time.monotonic() >= self._known_until:
            self._is_open = any(map(_listens_beyond_loopback, _SOCKET_LISTS))
            self._known_until = time.monotonic() + LOOK_SECONDS
        return self._is_open


def _listens_beyond_loopback(sockets: Path) -> bool:
    try:
        rows = sockets.read_text().splitlines()[1:]
    except FileNotFoundError:  # the kernel has no IPv6
        return False
    for row in rows:
        digits, _, port = row.split()[1].partition(":")
        if int(port, 16) == 53:
            words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
            if not ip_address(b"".join(w.to_bytes(4, sys.byteorder) for w in words)).is_loopback:
                return True
    return False
