"""Which replies may be sent again without the resolver, and for how long."""

import time
from collections.abc import Callable
from typing import Final

from turnout.core.addresses import pack
from turnout.core.protocols import Answer, Steady
from turnout.dns.cache import Entry, now
from turnout.dns.wire import TC, flags_of
from turnout.ext.replies import ReadyReplies

# Then one query takes the whole path, so that the cache keeps what is in use.
MAX_READY_SECONDS: Final = 30.0
MAX_CLOCK_STEP: Final = 1.0

# For a name, its asker's address and the answer just observed, if any.
Steadiness = Callable[[str, str, Answer | None], Steady | None]


class Ready:
    """Holds the replies. Whoever gives `steadiness` subscribes `clear` to what ends it early."""

    def __init__(self, steadiness: Steadiness | None, on_clear: Callable[[], None]) -> None:
        self._on_clear = on_clear
        self.replies = ReadyReplies()
        self.steadiness = steadiness
        self._wall_offset = time.time() - now()

    def clear(self) -> None:
        self.replies.clear()
        self._on_clear()

    def check_clock(self) -> None:
        """What the router has observed expires by the wall clock, which can be set."""
        offset = time.time() - now()
        if abs(offset - self._wall_offset) > MAX_CLOCK_STEP:
            self._wall_offset = offset
            self.clear()

    def keep(
        self,
        name: str,
        source: str,
        query: bytes,
        reply: bytes,
        entry: Entry | None,
        on_repeat: Callable[[], None] | None = None,
    ) -> None:
        """`entry` is what the reply was made from, if it came from a server.

        `on_repeat` is for a reply without one, and is called each time that it is sent again.
        """
        start, answer = now(), entry.answer_now() if entry else None
        steady = self.steadiness(name, source, answer) if self.steadiness else None
        if steady is None:
            return
        until = start + min(steady.seconds, MAX_READY_SECONDS)
        offsets: tuple[int, ...] = ()
        ttl, stored_at = 0, start
        if entry is not None:
            ttl, stored_at = entry.answer.ttl, entry.stored_at
            offsets = () if flags_of(reply) & TC else entry.ttl_offsets
            # The first query after it falls due must reach the resolver, which renews it.
            until = min(until, entry.due_at if start < entry.due_at else stored_at + ttl)
        if until > start:
            sender, on_repeat = pack(source), on_repeat or steady.on_repeat
            self.replies.keep(sender, query, reply, offsets, ttl, stored_at, until, on_repeat)
