"""The connection to a web server that a plain HTTP client's requests travel on."""

import asyncio
import socket

from turnout.proxy.client import Client
from turnout.proxy.wire import Wire


class Origin:
    """The carrier of one flow. Busy, it belongs to the task that made it; parked, to the loop."""

    def __init__(self, client: Client, host: str, port: int) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._client = client
        self._flow = client.flow(host, port)
        self._wire: Wire | None = None
        self._parked = False
        self._released = False

    async def open(self) -> None:
        self._wire = Wire(*await self._client.router.open(self._flow, self))

    @property
    def wire(self) -> Wire:
        assert self._wire is not None
        return self._wire

    @property
    def sent(self) -> int:
        return self._wire.bytes_written if self._wire else 0

    @property
    def received(self) -> int:
        return self._wire.bytes_read if self._wire else 0

    def close(self) -> None:
        """The router ends the flow, and with it any response under way."""
        if self._parked:
            self.release()
        elif not self._released:
            self._client.wire.reset_on_close()
            self._task.cancel()

    def park(self) -> None:
        """Waits for the next request. A server that hangs up or speaks meanwhile is let go."""
        self._parked = True
        self._task.get_loop().add_reader(self.wire.socket.fileno(), self.release)

    def resume(self, host: str, port: int) -> bool:
        """Takes the connection up again, if it leads there and still looks alive."""
        if not self._parked or (host, port) != (self._flow.host, self._flow.port):
            return False
        self._unpark()
        try:
            self.wire.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def release(self) -> None:
        self._unpark()
        if self._wire is not None and not self._released:
            self._released = True
            self._wire.close()
            self._client.router.finish(self._flow)

    def _unpark(self) -> None:
        if self._parked:
            self._parked = False
            self._task.get_loop().remove_reader(self.wire.socket.fileno())
