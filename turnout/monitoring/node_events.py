"""Turns one node's health and latencies into the few changes that are worth telling."""

import math
from collections import deque
from statistics import median
from typing import Literal

DOWN_SECONDS = 2.0  # a shorter outage is not told
UP_SECONDS = 2.0  # doubled by each relapse
MAX_UP_SECONDS = 300.0
RELAPSE_SECONDS = 600.0
BASELINE_SAMPLES, MIN_BASELINE_SAMPLES = 20, 3
SLOW_FACTOR, SLOW_MARGIN_MS = 3, 150.0
IN_A_ROW = 3


class NodeStory:
    def __init__(self) -> None:
        self.is_down = False  # as last told
        self._differs_since: float | None = None
        self._up_after, self._told_up = UP_SECONDS, -math.inf
        self._usual: deque[float] = deque(maxlen=BASELINE_SAMPLES)
        self._high: list[float] = []
        self._is_slow = False
        self._failures = 0
        self._cause = ""

    @property
    def baseline(self) -> float | None:
        return median(self._usual) if len(self._usual) >= MIN_BASELINE_SAMPLES else None

    @property
    def is_in_doubt(self) -> bool:
        """Whether the next measurement should come soon."""
        return bool(self._high and not self._is_slow) or 0 < self._failures < IN_A_ROW

    @property
    def failing(self) -> str | None:
        """Why checks fail that used to pass. One that never passed may be the wrong check."""
        return self._cause if self._failures >= IN_A_ROW and self._usual else None

    def health(self, is_down: bool, now: float) -> Literal["down", "up"] | None:
        if is_down == self.is_down:
            self._differs_since = None
            return None
        if self._differs_since is None:
            self._differs_since = now
        if now - self._differs_since < (DOWN_SECONDS if is_down else self._up_after):
            return None
        self.is_down, self._differs_since = is_down, None
        if not is_down:
            self._told_up = now
            return "up"
        is_relapse = now - self._told_up < RELAPSE_SECONDS
        self._up_after = min(2 * self._up_after, MAX_UP_SECONDS) if is_relapse else UP_SECONDS
        return "down"

    def failed(self, cause: str) -> None:
        self._failures, self._cause = self._failures + 1, cause

    def forget_failures(self) -> None:
        self._failures = 0

    def measured(self, milliseconds: float) -> bool:
        """Whether the node has just turned slow. If it stays so, that becomes its baseline."""
        self._failures, usual = 0, self.baseline
        if usual is None or milliseconds <= max(SLOW_FACTOR * usual, usual + SLOW_MARGIN_MS):
            self._usual.append(milliseconds)
            self._high, self._is_slow = [], False
            return False
        if self._is_slow:
            self._usual.append(milliseconds)
            return False
        self._high.append(milliseconds)
        self._is_slow = len(self._high) >= IN_A_ROW
        return self._is_slow
