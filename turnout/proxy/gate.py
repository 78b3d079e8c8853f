"""Who may use the proxy, and how much a client can hold before it has said what it wants."""

import asyncio
import hashlib
import hmac
import ipaddress
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from turnout.config.model import ProxySettings
from turnout.core.text import printable
from turnout.relay.intake import Access

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 2048
MAX_HANDSHAKES_PER_SOURCE = 256  # loopback is every local program, and has only the total
COMPLAINT_SECONDS = 10.0

log = logging.getLogger(__name__)


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _digest(user: bytes, password: bytes) -> bytes:
    return hashlib.sha256(len(user).to_bytes(4) + user + password).digest()


class Gate:
    def __init__(self) -> None:
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        self._logins: list[bytes] = []
        # Both in order of arrival.
        self._handshakes: dict[asyncio.Task[object], str] = {}
        self._by_source: dict[str, list[asyncio.Task[object]]] = {}
        self._quiet_until: dict[str, float] = {}

    def configure(self, settings: ProxySettings) -> None:
        self._networks = [ipaddress.ip_network(each, strict=False) for each in settings.allow]
        self._logins = [_digest(u.encode(), p.encode()) for u, p in settings.users.items()]

    @property
    def needs_password(self) -> bool:
        return bool(self._logins)

    @property
    def unchecked(self) -> Access:
        """Who may use the proxy with no further check, of its source or its destination."""
        return Access.NOBODY if self._logins else Access.LOOPBACK

    def admits(self, source: str) -> bool:
        if not self._networks or is_loopback(source):
            return True
        address = ipaddress.ip_address(source)
        if any(address in network for network in self._networks):
            return True
        self.complain("refused a client that is not in proxy.allow", source)
        return False

    def knows(self, user: bytes, password: bytes, source: str) -> bool:
        """Takes the same time whichever part is wrong."""
        offered = _digest(user, password)
        if sum(hmac.compare_digest(offered, login) for login in self._logins):
            return True
        self.complain("refused a wrong proxy user or password", source)
        return False

    def complain(self, event: str, detail: str) -> None:
        """Logs each `event`, which must be a fixed text, at most once in a while."""
        now = time.monotonic()
        if now >= self._quiet_until.get(event, 0.0):
            self._quiet_until[event] = now + COMPLAINT_SECONDS
            log.warning("%s (%s)", event, printable(detail))

    @contextmanager
    def handshake(self, source: str) -> Iterator[None]:
        """Cancels the current task if it stays too long, or a newer handshake needs its place.

        The oldest gives way, so that idle connections cannot lock honest clients out.
        """
        task = asyncio.current_task()
        assert task is not None
        siblings = self._by_source.get(source, [])
        if len(siblings) >= MAX_HANDSHAKES_PER_SOURCE and not is_loopback(source):
            self._evict(siblings[0])
        elif len(self._handshakes) >= MAX_HANDSHAKES:
            self._evict(next(iter(self._handshakes)))
        self._handshakes[task] = source
        self._by_source.setdefault(source, []).append(task)
        timer = task.get_loop().call_later(HANDSHAKE_SECONDS, task.cancel)
        try:
            yield
        finally:
            timer.cancel()
            self._forget(task)

    def _evict(self, task: asyncio.Task[object]) -> None:
        self.complain("too many unfinished handshakes; dropped the oldest", self._handshakes[task])
        self._forget(task)
        task.cancel()

    def _forget(self, task: asyncio.Task[object]) -> None:
        if (source := self._handshakes.pop(task, None)) is not None:
            self._by_source[source].remove(task)
            if not self._by_source[source]:
                del self._by_source[source]
