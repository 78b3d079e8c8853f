"""How long to wait before starting again something that keeps dying."""

from typing import Final

FIRST_DELAY: Final = 0.1
MAX_DELAY: Final = 2.0
STABLE_SECONDS: Final = 10.0  # a life this long starts the delays afresh


class Backoff:
    def __init__(self) -> None:
        self._delay = FIRST_DELAY

    def next_delay(self, lived: float = 0.0) -> float:
        delay = FIRST_DELAY if lived > STABLE_SECONDS else self._delay
        self._delay = min(2 * delay, MAX_DELAY)
        return delay
