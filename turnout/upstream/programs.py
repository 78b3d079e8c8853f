"""Finds, starts, watches and ends the programs that run as children."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal

from turnout.core.errors import Failure
from turnout.core.protocols import Refused
from turnout.upstream.system import cpu_use

# What a child must be able to do: nothing, mark its sockets, or run a WireGuard link.
Role = Literal["plain", "marking", "link", "link-low-port"]

SLOW_START: Final = 10.0  # after this, a child's nodes count as down until it is ready
START_TIMEOUT: Final = 600.0  # after this, it is taken for hung and is started again

FIRST_DELAY: Final = 0.1
MAX_DELAY: Final = 2.0
STABLE_SECONDS: Final = 10.0  # a life this long starts the delays afresh

PING_INTERVAL: Final = 2.0
SAMPLE_INTERVAL: Final = 1.0
MAX_IDLE_SAMPLES: Final = 8
MAX_CPU_SECONDS: Final = 120.0
MAX_BLIND_SAMPLES: Final = 120  # where the system does not tell what a process is doing


def find_program(name: str) -> str | None:
    """The working directory has no say in it."""
    return shutil.which(name, path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))


def environment_for(role: Role, withheld: str = "(?!)") -> dict[str, str]:
    """Ours, without the variables whose names match `withheld`."""
    kept = {k: v for k, v in os.environ.items() if not re.fullmatch(withheld, k)}
    return kept | {"TURNOUT_ROLE": role}


def launcher_command(*arguments: str) -> list[str]:
    if sys.platform == "win32" and arguments[0] == "program":
        return list(arguments[1:])  # there is no exec, and the daemon's job ties the child to it
    launcher = Path(__file__).with_name("launcher.py")
    return [sys.executable, "-I", "-S", str(launcher), str(os.getpid()), *arguments]


def kill(child: subprocess.Popen[bytes]) -> None:
    """No child keeps state to save. Its whole group goes, in case it is a wrapper."""
    if child.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                child.kill()
            else:
                os.killpg(child.pid, signal.SIGKILL)


async def reap(child: subprocess.Popen[bytes]) -> int:
    """The status of a child that has been killed."""
    while (status := child.poll()) is None:
        await asyncio.sleep(0.005)
    return status


class Backoff:
    """How long to wait before starting again something that keeps dying."""

    def __init__(self) -> None:
        self._delay = FIRST_DELAY

    def next_delay(self, lived: float = 0.0) -> float:
        delay = FIRST_DELAY if lived > STABLE_SECONDS else self._delay
        self._delay = min(2 * delay, MAX_DELAY)
        return delay


async def until_frozen(pid: int, ping: Callable[[], Awaitable[object]]) -> str:
    """Notices a child that has stopped working although its process lives.

    The child is asked something that it answers by itself, so a dead server plays no part. Waiting
    alone proves nothing on a slow machine: what counts is how often the child is found neither
    running nor waiting to run, and how much CPU time it spends without answering.

    Returns once the child is frozen, and says how that shows. `ping` must not time out.
    """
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
