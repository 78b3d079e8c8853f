"""Reading and writing a child's pipes without holding up the event loop."""

import asyncio
import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from turnout.core.readiness import readable, writable


class WatchedPipes:
    async def read(self, descriptor: int, limit: int) -> bytes:
        await readable(descriptor)
        return os.read(descriptor, limit)

    async def write(self, descriptor: int, data: bytes) -> None:
        if sys.platform != "win32":
            os.set_blocking(descriptor, False)
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                await writable(descriptor)

    def close(self) -> None:
        """The loop watches a pipe only during a call."""


class ThreadedPipes:
    """For Windows, where only sockets can be watched."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    async def read(self, descriptor: int, limit: int) -> bytes:
        return await asyncio.wrap_future(self._thread.submit(os.read, descriptor, limit))

    async def write(self, descriptor: int, data: bytes) -> None:
        try:
            while data:
                written = await asyncio.wrap_future(self._thread.submit(os.write, descriptor, data))
                data = data[written:]
        except OSError as error:
            if error.errno == errno.EINVAL:  # how Windows says that the reader has gone
                raise BrokenPipeError from error
            raise

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def make_pipes() -> WatchedPipes | ThreadedPipes:
    return ThreadedPipes() if sys.platform == "win32" else WatchedPipes()
