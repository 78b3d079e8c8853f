"""What went wrong, and the counts that show how much was tried."""

import time
from collections import Counter
from contextlib import contextmanager

SHOWN_OF_A_KIND = 5


def say(text):
    print(time.strftime("%H:%M:%S"), text, flush=True)


class Findings:
    def __init__(self):
        self.counts = Counter()
        self.failures = Counter()
        self._shown = Counter()
        self._expected = {}
        self._doing = "setting up"

    def begin(self, doing):
        self._doing = doing
        self._shown.clear()

    def add(self, kind, detail):
        if kind in self._expected:
            self._expected[kind].append(detail)
            return
        self.failures[kind] += 1
        self._shown[kind] += 1
        if self._shown[kind] <= SHOWN_OF_A_KIND:
            say(f"FAILED ({kind}) in {self._doing}: {detail}")

    @contextmanager
    def expecting(self, kind):
        """For a control: collects the findings of one kind instead of failing on them."""
        self._expected[kind] = []
        try:
            yield self._expected[kind]
        finally:
            del self._expected[kind]
