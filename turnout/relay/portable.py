"""The relay for any system, on an event loop that has `add_reader`."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from turnout.relay import interface
from turnout.relay.sockets import reset, tune, unacknowledged

CHUNK = 128 * 1024  # the most that is held for a stalled reader
READS_PER_TURN = 4
ERROR_CHECK_INTERVAL = 1.0
DRAIN_CHECK_INTERVAL = 0.02
BLIND_DRAIN_TIME = 1.0  # allowed for the last bytes where the send queue cannot be seen


class _Side:
    """One socket, and the bytes on their way from it to the other."""

    __slots__ = ("broken", "count", "ended", "held", "reading", "shut", "socket", "writing")

    def __init__(self, sock: socket.socket, early: bytes) -> None:
        self.socket = sock
        self.held: bytes | memoryview = early
        self.count = len(early)
        self.ended = False  # nothing more will be read from it
        self.shut = False  # it has been sent an EOF
        self.broken = False
        self.reading = False  # these two say what the loop is watching for
        self.writing = False


class PortableLink:
    __slots__ = (
        "_buffer",
        "_client",
        "_done",
        "_links",
        "_loop",
        "_next_turn",
        "_progress",
        "_timer",
        "_upstream",
    )

    def __init__(
        self, relay: "PortableRelay", client: _Side, upstream: _Side, done: Callable[[], None]
    ) -> None:
        self._loop = relay.loop
        self._buffer = relay.buffer
        self._links = relay.links
        self._client = client
        self._upstream = upstream
        self._done: Callable[[], None] | None = done
        self._next_turn: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._progress: tuple[int, float] | None = None  # since a reset: bytes delivered, and when
        self._links.add(self)

    @property
    def sent(self) -> int:
        return self._client.count

    @property
    def received(self) -> int:
        return self._upstream.count

    def close(self) -> None:
        self._finish(reset)

    def advance(self) -> None:
        """Moves what can be moved, in each direction that is not waiting for the loop."""
        if self._done is None:
            return
        client, upstream = self._client, self._upstream
        for source, sink in (client, upstream), (upstream, client):
            if not (source.reading or sink.writing):
                self._pump(source, sink)
        self._settle()

    def _on_ready(self, source: _Side, sink: _Side) -> None:
        self._pump(source, sink)
        self._settle()

    def _on_turn(self) -> None:
        self._next_turn = None
        self.advance()

    def _take_another_turn(self) -> None:
        if self._next_turn is None:
            self._next_turn = self._loop.call_soon(self._on_turn)

    def _pump(self, source: _Side, sink: _Side) -> None:
        # A socket is watched only after it said "would block": uvloop reports one with an error
        # a single time, however much is left to read.
        wait_to_read = False
        for _ in range(READS_PER_TURN):
            self._flush(source, sink)
            if source.held or source.ended:
                break
            if not self._read(source, sink):
                wait_to_read = True
                break
        else:
            self._flush(source, sink)
            self._take_another_turn()
        if source.ended and not (source.held or source.broken or sink.broken or sink.shut):
            sink.shut = True
            try:
                sink.socket.shutdown(socket.SHUT_WR)
            except OSError:
                self._break(sink)
        self._watch(source, sink, wait_to_read, bool(source.held))

    def _read(self, source: _Side, sink: _Side) -> bool:
        """False if it would block."""
        try:
            size = source.socket.recv_into(self._buffer)
        except BlockingIOError:
            if not source.broken:
                return False
            size = 0
        except OSError:
            self._break(source)
            size = 0
        if size == 0:
            source.ended = True
        elif not sink.broken:  # else dropped, so that a peer stuck in a write gets to its read
            source.count += size
            source.held = self._buffer[:size]
        return True

    def _flush(self, source: _Side, sink: _Side) -> None:
        try:
            while source.held and not sink.broken:
                source.held = source.held[sink.socket.send(source.held) :]
        except BlockingIOError:
            source.held = bytes(source.held)  # the buffer is shared between links
            return
        except OSError:
            self._break(sink)
        source.held = b""

    def _break(self, side: _Side) -> None:
        if not side.broken:
            side.broken = True
            self._watch(self._client, self._upstream, False, False)
            self._watch(self._upstream, self._client, False, False)
            self._cancel_timer()
            self._take_another_turn()

    def _watch(self, source: _Side, sink: _Side, read: bool, write: bool) -> None:
        if source.reading != read:
            source.reading = read
            if read:
                self._loop.add_reader(source.socket.fileno(), self._on_ready, source, sink)
            else:
                self._loop.remove_reader(source.socket.fileno())
        if sink.writing != write:
            sink.writing = write
            if write:
                self._loop.add_writer(sink.socket.fileno(), self._on_ready, source, sink)
            else:
                self._loop.remove_writer(sink.socket.fileno())

    def _settle(self) -> None:
        client, upstream = self._client, self._upstream
        if client.broken or upstream.broken:
            dead, survivor = (client, upstream) if client.broken else (upstream, client)
            if survivor.broken or self._drained(dead, survivor):
                self.close()
            else:
                self._check_after(DRAIN_CHECK_INTERVAL)
        elif client.shut and upstream.shut:
            self._finish(socket.socket.close)
        elif not (client.reading and upstream.reading):
            # The loop cannot report a reset on a socket that is not being read.
            self._check_after(ERROR_CHECK_INTERVAL)

    def _drained(self, dead: _Side, survivor: _Side) -> bool:
        """Whether the survivor has all that the dead side sent, or has stopped taking it."""
        queued = unacknowledged(survivor.socket)
        delivered = dead.count - len(dead.held) - (queued or 0)
        now = self._loop.time()
        if self._progress is None or self._progress[0] != delivered:
            self._progress = delivered, now
        stalled = now - self._progress[1]
        if dead.ended and not dead.held and not queued:
            return queued == 0 or dead.count == 0 or stalled >= BLIND_DRAIN_TIME
        return stalled >= interface.DRAIN_TIMEOUT

    def _check_after(self, delay: float) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(delay, self._check)

    def _check(self) -> None:
        self._timer = None
        for side in self._client, self._upstream:
            if side.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._break(side)
        self._settle()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _finish(self, close: Callable[[socket.socket], None]) -> None:
        if self._done is None:
            return
        done, self._done = self._done, None
        self._links.remove(self)
        self._cancel_timer()
        self._watch(self._client, self._upstream, False, False)
        self._watch(self._upstream, self._client, False, False)
        for side in self._client, self._upstream:
            side.held = b""
            with suppress(OSError):
                close(side.socket)
        self._loop.call_soon(done)


class PortableRelay:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.buffer = memoryview(bytearray(CHUNK))
        self.links: set[PortableLink] = set()
        self._closed = False

    def join(
        self,
        client: socket.socket,
        upstream: socket.socket,
        to_upstream: bytes,
        to_client: bytes,
        done: Callable[[], None],
    ) -> PortableLink:
        link = PortableLink(self, _Side(client, to_upstream), _Side(upstream, to_client), done)
        if self._closed:
            link.close()
        else:
            tune(client)
            tune(upstream)
            link.advance()
        return link

    def close(self) -> None:
        self._closed = True
        for link in list(self.links):
            link.close()
