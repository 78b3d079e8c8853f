"""Takes a burst of new flows a few at a time, so that other sources' flows pass between them."""

import asyncio
from collections import deque

EACH_TURN = 16  # flows of one source in one turn of the event loop


class Turnstile:
    """Those who wait are bounded by their ingress's shares."""

    def __init__(self) -> None:
        self._passed: dict[str, int] = {}  # in this turn
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def wait(self, source: str) -> asyncio.Future[None] | None:
        """None if the flow may go on at once."""
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._turn)
        passed = self._passed[source] = self._passed.get(source, 0) + 1
        if passed <= EACH_TURN:
            return None
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(source, deque()).append(turn)
        return turn

    def _turn(self) -> None:
        self._passed = dict.fromkeys(self._waiting, EACH_TURN)
        for source, queue in list(self._waiting.items()):
            for _ in range(min(EACH_TURN, len(queue))):
                if not (turn := queue.popleft()).cancelled():
                    turn.set_result(None)
            if not queue:
                del self._waiting[source]
        if self._passed:
            asyncio.get_running_loop().call_soon(self._turn)
