from collections.abc import Callable

class ReadyReplies:
    @property
    def generation(self) -> int: ...
    def clear(self) -> None: ...
    def keep(
        self,
        address: bytes,
        query: bytes,
        message: bytes,
        ttl_offsets: tuple[int, ...],
        ttl: int,
        stored_at: float,
        until: float,
        on_repeat: Callable[[], None] | None,
    ) -> None: ...
    def answer(self, address: bytes, query: bytes, now: float) -> bytes | None: ...
