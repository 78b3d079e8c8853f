"""What every relay promises.

- An EOF passes each way on its own, with no time limit, and quiet links are never cut.
- When one side is reset, the other gets what was already received and is then reset too, so a
  truncated stream never ends in a clean EOF.
- A side that stops reading stops the reading of the other: no buffer grows.
"""

import socket
from collections.abc import Callable
from typing import Protocol

KEEPALIVE_IDLE = 300  # seconds of silence before the kernel asks whether a peer still exists
DRAIN_TIMEOUT = 30.0  # seconds that the survivor of a reset may go without taking a byte
CONNECT_TIMEOUT = 10.0  # seconds, where the relay itself dials


class Link(Protocol):
    """Two joined sockets. The counts include the early bytes, are live and outlast the link."""

    @property
    def sent(self) -> int:
        """Bytes taken from the client."""

    @property
    def received(self) -> int:
        """Bytes taken from the upstream."""

    def close(self) -> None:
        """Resets both sides, unless the link has already ended."""


class Relay(Protocol):
    """Used only from the thread of the loop that it was made in."""

    def join(
        self,
        client: socket.socket,
        upstream: socket.socket,
        to_upstream: bytes,
        to_client: bytes,
        done: Callable[[], None],
    ) -> Link:
        """Takes over two connected, non-blocking sockets that no loop watches.

        `done` runs once on the loop after both are closed, never from inside `join` or `close`.
        """

    def close(self) -> None:
        """Resets every link, and any that is joined later."""
