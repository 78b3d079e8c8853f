"""Finds out whether another firewall drops what the portable path writes to the TUN.

An accept in our table cannot overrule a drop in theirs, and the loss is silent.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Sequence

from turnout.core import marks
from turnout.core.addresses import family_of
from turnout.core.tasks import persevere
from turnout.relay.sockets import reset
from turnout.tun.device_linux import NAME
from turnout.tun.tcp import TcpIntake

log = logging.getLogger(__name__)

INTERVAL = 30.0
INTERVAL_WHILE_FAILING = 1.0
PATIENCE = 0.7
ATTEMPTS = 2  # a stalled daemon is not an obstacle
# Addresses that no host has (RFC 7600, RFC 6666). The probe is bound to the TUN and ends there.
_NOWHERE = {socket.AF_INET: "192.0.0.8", socket.AF_INET6: "100::1"}
_DISCARD_PORT = 9
OBSTACLE = (
    f"another firewall drops what comes from {NAME}, so captured TCP cannot connect. A strict "
    f'reverse-path (fib) filter does that. Put `iifname "{NAME}" accept` first in its prerouting '
    "and input chains, or set gateway.offload to true"
)


class SelfTest:
    def __init__(self, intake: TcpIntake, own: Sequence[str], applies: Callable[[], bool]) -> None:
        self.failing = False
        self._intake, self._own, self._applies = intake, own, applies
        self._due = asyncio.Event()
        self._task = persevere("test the gateway", self._repeat)

    def run_soon(self) -> None:
        """Call it once the steering is in place."""
        self._due.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    async def _repeat(self) -> None:
        await self._due.wait()
        while True:
            self._due.clear()
            failing = self._applies() and not all([await self._passes(own) for own in self._own])
            if failing and not self.failing:
                log.error("%s", OBSTACLE)
            self.failing = failing
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_WHILE_FAILING if failing else INTERVAL):
                    await self._due.wait()

    async def _passes(self, own: str) -> bool:
        for _ in range(ATTEMPTS):
            try:
                await self._connect(own)
            except TimeoutError:
                continue
            except OSError:  # no route or no descriptor, which says nothing of a firewall
                return True
            return True
        return False

    async def _connect(self, own: str) -> None:
        family = family_of(own)
        target = _NOWHERE[family], _DISCARD_PORT
        with socket.socket(family) as probe:
            probe.setblocking(False)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, marks.ASK)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, NAME.encode())
            probe.bind((own, 0))
            with self._intake.probed((own, probe.getsockname()[1], *target)) as accepted:
                async with asyncio.timeout(PATIENCE):
                    await asyncio.get_running_loop().sock_connect(probe, target)
                    reset(await accepted)
