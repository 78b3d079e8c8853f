"""Peers that exist only in memory, for the code that talks to a socket."""

from collections.abc import Coroutine
from typing import Any

from turnout.core.protocols import Refusal, Refused
from turnout.upstream.handshake import Conversation


class Script:
    """Stands in for a socket whose peer sends `data`, `step` bytes at a time, and hangs up."""

    def __init__(self, data: bytes, step: int) -> None:
        self.unread, self.sent, self._step = data, b"", step

    def recv(self, size: int, peek: int = 0) -> bytes:
        data = self.unread[: min(size, self._step)]
        if not peek:
            self.unread = self.unread[len(data) :]
        return data

    def send(self, data: bytes) -> int:
        self.sent += data
        return len(data)

    def shutdown(self, how: int) -> None:
        pass


class ScriptedProxy(Conversation):
    async def _fill(self) -> None:
        if not (data := self.socket.recv(4096)):
            raise Refused(Refusal.NODE_DOWN, "hung up")
        self._buffer += data

    @property
    def rest(self) -> bytes:
        return self.stream().unread + self.socket.unread


def steps(data: bytes) -> tuple[int, int]:
    """All at once, and in pieces."""
    return len(data) + 1, 1 + len(data) % 7 + len(data) // 32


def finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine that waits for nothing, with no loop."""
    try:
        while True:
            coroutine.send(None)
    except StopIteration as end:
        return end.value
