from collections.abc import Callable

from turnout.ext.packets import Packet

MAX_QUEUED: int

class Queued:
    @property
    def packet(self) -> Packet: ...
    @property
    def mark(self) -> int: ...
    @property
    def link(self) -> int:
        """The index of the link that it is routed to, or 0 before routing."""
    @property
    def is_leaving(self) -> bool:
        """Whether it has passed the forward or output chains."""
    @property
    def has_user(self) -> bool:
        """False if its socket is the kernel's own, or had closed when it was queued."""

class Queue:
    def __init__(self, number: int, on_packet: Callable[[Queued], None]) -> None: ...
    def repeat(self, queued: Queued, mark: int) -> None: ...
    def drop(self, queued: Queued) -> None: ...
    def close(self) -> None: ...
