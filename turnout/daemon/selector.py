"""A selector for systems that have only `select`."""

import select
import selectors

MAX_SOCKETS_AT_ONCE = 500  # Python's select() on Windows raises above 512
MAX_WAIT_SECONDS = 0.25  # Ctrl-C does not interrupt it there
BATCH_WAIT_SECONDS = 0.005  # one batch is waited for, and the others go unwatched meanwhile

_Ready = list[tuple[selectors.SelectorKey, int]]


class BatchingSelector(selectors.SelectSelector):
    def select(self, timeout: float | None = None) -> _Ready:
        keys = list(self.get_map().values())
        first, *others = [
            keys[start : start + MAX_SOCKETS_AT_ONCE]
            for start in range(0, len(keys) or 1, MAX_SOCKETS_AT_ONCE)
        ]
        ready = [each for batch in others for each in _ready_in(batch, 0)]
        longest = 0 if ready else BATCH_WAIT_SECONDS if others else MAX_WAIT_SECONDS
        wait = longest if timeout is None else max(0, min(timeout, longest))
        return _ready_in(first, wait) + ready


def _ready_in(keys: list[selectors.SelectorKey], timeout: float) -> _Ready:
    readers = [key.fd for key in keys if key.events & selectors.EVENT_READ]
    writers = [key.fd for key in keys if key.events & selectors.EVENT_WRITE]
    # Windows reports a failed connect as an exceptional condition, and not as writable.
    readable, writable, failed = select.select(readers, writers, writers, timeout)
    events = dict.fromkeys(readable, selectors.EVENT_READ)
    for descriptor in (*writable, *failed):
        events[descriptor] = events.get(descriptor, 0) | selectors.EVENT_WRITE
    return [(key, events[key.fd]) for key in keys if key.fd in events]
