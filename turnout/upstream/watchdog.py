"""Notices a child that has stopped working although its process lives.

The child is asked something that it answers by itself, so a dead server plays no part. Waiting
alone proves nothing on a slow machine: what counts is how often the child is found neither running
nor waiting to run, and how much CPU time it spends without answering.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

from turnout.core.errors import Failure
from turnout.core.protocols import Refused
from turnout.upstream.system import cpu_use

PING_INTERVAL: Final = 2.0
SAMPLE_INTERVAL: Final = 1.0
MAX_IDLE_SAMPLES: Final = 8
MAX_CPU_SECONDS: Final = 120.0
MAX_BLIND_SAMPLES: Final = 120  # where the system does not tell what a process is doing


async def until_frozen(pid: int, ping: Callable[[], Awaitable[object]]) -> str:
    """Returns once the child is frozen, and says how that shows. `ping` must not time out."""
    while True:
        await asyncio.sleep(PING_INTERVAL)
        answer = asyncio.create_task(_attempt(ping))
        try:
            if symptom := await _symptom(pid, answer):
                return symptom
        finally:
            answer.cancel()


async def _attempt(ping: Callable[[], Awaitable[object]]) -> None:
    # An error is either the child's reaction or our own shortage, and neither shows a freeze.
    with suppress(OSError, Refused, Failure):
        await ping()


async def _symptom(pid: int, answer: asyncio.Task[None]) -> str | None:
    """Samples the child until it answers. Samples are counted, since our own process may stall."""
    idle = blind = 0
    first = last = None
    while not (await asyncio.wait([answer], timeout=SAMPLE_INTERVAL))[0]:
        use = await asyncio.to_thread(cpu_use, pid)
        if answer.done():
            break
        if use is None:
            blind += 1
            if blind >= MAX_BLIND_SAMPLES:
                return "it does not answer"
            continue
        seconds, is_runnable = use
        first = seconds if first is None else first
        idle += seconds == last and not is_runnable
        last = seconds
        if idle >= MAX_IDLE_SAMPLES:
            return "it neither runs nor answers"
        if seconds - first > MAX_CPU_SECONDS:
            return "it uses the CPU and does not answer"
    answer.result()
    return None
