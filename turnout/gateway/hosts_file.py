"""Teaches the router the names in the hosts file, for which programs send no DNS query."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from ipaddress import ip_address

from turnout.core.names import normalise_name
from turnout.core.protocols import Answer
from turnout.core.tasks import paced, supervise
from turnout.dns.system import RECHECK_SECONDS, SystemConfig, SystemPaths
from turnout.router.judge import Judge
from turnout.router.observed import RENEWAL_STEP


class HostsFile:
    """Files each entry as an answer, again when the file changes and before it would expire.

    `enforce` writes what the addresses call for into the kernel.
    """

    def __init__(
        self,
        judge: Judge,
        enforce: Callable[[list[str]], Awaitable[None]],
        paths: SystemPaths | None = None,
    ) -> None:
        self._judge, self._enforce = judge, enforce
        self._system = SystemConfig(paths or SystemPaths())
        self._taught: dict[str, list[str]] | None = None
        self._taught_at = -math.inf
        self._task: asyncio.Task[None] | None = None

    def follow(self) -> None:
        self._task = self._task or supervise("follow the hosts file", self._follow)

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = None

    async def teach(self) -> None:
        hosts, now = await asyncio.to_thread(self._system.hosts), time.time()
        if hosts is self._taught and abs(now - self._taught_at) < RENEWAL_STEP:
            return
        touched: list[str] = []
        async for answer in paced(await asyncio.to_thread(_answers, hosts)):
            touched += self._judge.learn(answer)
        if touched:
            await self._enforce(touched)
        self._taught, self._taught_at = hosts, now

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            await self.teach()


def _answers(hosts: dict[str, list[str]]) -> list[Answer]:
    """Leaves out the addresses that lead nowhere, of which a blocklist has very many."""
    distinct = {address for addresses in hosts.values() for address in addresses}
    routed = set(filter(_is_routed, distinct))
    answers = []
    for name, addresses in hosts.items():
        if kept := tuple(address for address in addresses if address in routed):
            try:
                answers.append(
                    Answer(normalise_name(name), (), kept, RENEWAL_STEP, is_from_dns=False)
                )
            except ValueError:
                continue  # no rule can name it
    return answers


def _is_routed(text: str) -> bool:
    address = ip_address(text)
    nowhere = address.is_loopback or address.is_unspecified or address.is_multicast
    return not (nowhere or address.is_reserved)
