"""What devices call themselves. Any of them can claim any name, so these are only shown."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from turnout.core import marks
from turnout.core.addresses import Endpoint, family_of
from turnout.core.text import printable

# dnsmasq's own, then as NetworkManager and Pi-hole run it.
LEASE_FILES = (
    "var/lib/misc/dnsmasq*.leases",
    "var/lib/NetworkManager/dnsmasq-*.leases",
    "etc/pihole/dhcp.leases",
)
MAX_LEASE_BYTES = 1 << 20
MAX_NAME_LENGTH = 63
MAX_ASKING = 32
MAX_REMEMBERED = 1024
ANSWER_SECONDS = 1.0
FIRST_WAIT_SECONDS = 0.2
FOUND_SECONDS, MISSED_SECONDS = 600.0, 60.0
MDNS_PORT = 5353


def leased_names(root: Path = Path("/")) -> dict[str, str]:
    """By MAC. It blocks."""
    names = {}
    for line in _lease_lines(root):
        match line.split():
            case [_expiry, mac, _address, name, *_] if name != "*":
                names[mac.lower()] = _shown(name)
    return names


def _lease_lines(root: Path) -> Iterator[str]:
    for pattern in LEASE_FILES:
        with contextlib.suppress(OSError):
            for path in root.glob(pattern):
                with path.open(encoding="utf-8", errors="replace") as file:
                    yield from file.read(MAX_LEASE_BYTES).splitlines()


class AnnouncedNames:
    """Asks the router's DNS, and then the device by mDNS, for the name at an address."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, str | None]] = {}  # with when to ask again
        self._asking: dict[str, asyncio.Task[None]] = {}

    async def names(self, wanted: Mapping[str, tuple[str, str | None]]) -> dict[str, str]:
        """`wanted` has each key's address and its router's. Slow answers serve the next call."""
        now, begun = time.monotonic(), []
        for key, (address, router) in wanted.items():
            is_due = self._known.get(key, (0.0, None))[0] <= now and key not in self._asking
            if is_due and len(self._asking) < MAX_ASKING:
                servers = [*([(router, 53)] if router else []), (address, MDNS_PORT)]
                self._asking[key] = asyncio.create_task(self._learn(key, address, servers))
                begun.append(self._asking[key])
        if begun:
            await asyncio.wait(begun, timeout=FIRST_WAIT_SECONDS)
        return {key: name for key, (_, name) in self._known.items() if name}

    async def _learn(self, key: str, address: str, servers: Sequence[Endpoint]) -> None:
        try:
            name = None
            for server in servers:
                name = name or await _ask(server, address)
            _, before = self._known.pop(key, (0.0, None))
            rest = FOUND_SECONDS if name else MISSED_SECONDS
            self._known[key] = time.monotonic() + rest, name or before
            if len(self._known) > MAX_REMEMBERED:
                del self._known[next(iter(self._known))]
        finally:
            del self._asking[key]


async def _ask(server: Endpoint, address: str) -> str | None:
    import dns.exception
    import dns.message
    import dns.rdatatype
    import dns.reversename

    query = dns.message.make_query(dns.reversename.from_address(address), "PTR", flags=0)
    try:
        with socket.socket(family_of(server[0]), socket.SOCK_DGRAM) as asker:
            if sys.platform == "linux":
                with contextlib.suppress(PermissionError):
                    asker.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, marks.SELF)
            asker.setblocking(False)
            asker.connect(server)
            asker.send(query.to_wire())
            async with asyncio.timeout(ANSWER_SECONDS):
                reply = dns.message.from_wire(
                    await asyncio.get_running_loop().sock_recv(asker, 4096)
                )
    except (OSError, dns.exception.DNSException):
        return None
    for records in reply.answer if reply.id == query.id else ():
        # mDNS may set a bit of the class, which leaves the record unparsed.
        target = getattr(records[0], "target", None) if records else None
        if records.rdtype == dns.rdatatype.PTR and target:
            return _shown(target.labels[0].decode(errors="replace")) or None
    return None


def _shown(name: str) -> str:
    return printable(name)[:MAX_NAME_LENGTH]
