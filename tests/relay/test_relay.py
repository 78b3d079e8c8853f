"""One suite for both relays under both loops. The peers are blocking sockets."""

import asyncio
import os
import random
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import uvloop

from tests.waiting import eventually
from turnout.relay import interface, make_relay
from turnout.relay.portable import PortableRelay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")

BULK = random.Random(0).randbytes(6_000_000)


def descriptors():
    return set(os.listdir("/proc/self/fd"))


def read_to_end(sock):
    """All that arrives, and whether it ended with a clean EOF."""
    data = bytearray()
    try:
        while chunk := sock.recv(1 << 20):
            data += chunk
    except ConnectionResetError:
        return bytes(data), False
    return bytes(data), True


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def send_all_and_eof(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def send_until_stalled(sock):
    """Sends a repeating BULK, and returns what the socket took."""
    sent = 0
    sock.settimeout(0.2)
    with suppress(TimeoutError):
        while True:
            sent += sock.send(memoryview(BULK)[sent % len(BULK) :])
            assert sent < 100_000_000
    sock.settimeout(20)
    return (BULK * (sent // len(BULK) + 1))[:sent]


class Joined:
    def __init__(self, rig, client, upstream, to_upstream=b"", to_client=b""):
        (self.client, near), (self.server, far) = client, upstream
        self.done_in = []
        self.link = rig.call(rig.relay.join, near, far, to_upstream, to_client, self._done)
        rig.joined.append(self)

    def _done(self):
        self.done_in.append(threading.current_thread())

    def wait(self):
        eventually(lambda: self.done_in)


class Rig:
    def __init__(self, relay_factory, loop, stack):
        self.loop, self.stack, self.joined = loop, stack, []
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.relay = self.call(relay_factory)

    def call(self, function, *args):
        async def on_loop():
            return function(*args)

        return asyncio.run_coroutine_threadsafe(on_loop(), self.loop).result(20)

    def pair(self, unix=False):
        """A peer's socket, and the relay's end of it."""
        if unix:
            outer, inner = socket.socketpair()
        else:
            outer = socket.create_connection(self.listener.getsockname())
            inner = self.listener.accept()[0]
        outer.settimeout(20)
        inner.setblocking(False)
        return self.stack.enter_context(outer), inner

    def join(self, *early):
        return Joined(self, self.pair(), self.pair(), *early)


@pytest.fixture(params=[asyncio.SelectorEventLoop, uvloop.new_event_loop], ids=["asyncio", "uv"])
def loop(request):
    loop = request.param()
    errors = []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(20)
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert not errors


@pytest.fixture(params=[PortableRelay, make_relay], ids=["portable", "native"])
def rig(request, loop):
    before = descriptors()
    with ExitStack() as stack:
        rig = Rig(request.param, loop, stack)
        yield rig
        rig.call(rig.relay.close)
        loop_thread = rig.call(threading.current_thread)
        assert all(joined.done_in == [loop_thread] for joined in rig.joined)
    assert descriptors() <= before


def test_linux_gets_the_native_relay():
    async def main():
        relay = make_relay()
        relay.close()
        return type(relay).__name__

    assert asyncio.run(main()) == "NativeRelay"


def test_early_bytes_come_first_and_counts_are_live(rig):
    j = rig.join(b"early ", b"hi ")
    j.client.sendall(b"request")
    j.server.sendall(b"reply")
    eventually(lambda: (j.link.sent, j.link.received) == (13, 8))
    j.client.shutdown(socket.SHUT_WR)
    j.server.shutdown(socket.SHUT_WR)
    assert read_to_end(j.server) == (b"early request", True)
    assert read_to_end(j.client) == (b"hi reply", True)
    j.wait()
    rig.call(j.link.close)
    assert (j.link.sent, j.link.received) == (13, 8)


@pytest.mark.parametrize("unix", [False, True])
def test_bulk_both_ways_at_once(rig, unix):
    j = Joined(rig, rig.pair(), rig.pair(unix), BULK[:3_000_000])
    with ThreadPoolExecutor(3) as pool:
        pool.submit(send_all_and_eof, j.client, BULK[3_000_000:])
        pool.submit(send_all_and_eof, j.server, BULK[::-1])
        uploaded = pool.submit(read_to_end, j.server)
        assert read_to_end(j.client) == (BULK[::-1], True)
        assert uploaded.result() == (BULK, True)
    j.wait()
    assert j.link.sent == j.link.received == len(BULK)


@pytest.mark.parametrize("client_first", [True, False])
def test_half_close_has_no_time_limit(rig, monkeypatch, client_first):
    monkeypatch.setattr(interface, "DRAIN_TIMEOUT", 0.01)
    j = rig.join()
    first, second = (j.client, j.server) if client_first else (j.server, j.client)
    send_all_and_eof(first, b"question")
    assert read_to_end(second) == (b"question", True)
    time.sleep(0.1)
    assert not j.done_in
    send_all_and_eof(second, b"answer")
    assert read_to_end(first) == (b"answer", True)
    j.wait()


@pytest.mark.parametrize("early", [b"", b"a write that meets the reset first"])
def test_a_reset_before_the_join_is_not_a_clean_end(rig, early):
    server, far = rig.pair()
    server.sendall(b"partial")
    reset(server)
    j = Joined(rig, rig.pair(), (server, far), early)
    assert read_to_end(j.client) == (b"partial", False)


def test_a_reset_waits_for_a_slow_reader_that_is_stuck_writing(rig):
    j = rig.join()
    sent = send_until_stalled(j.server)
    taken = j.link.received
    reset(j.server)
    j.client.sendall(BULK * 3)
    data, clean = read_to_end(j.client)
    assert not clean
    assert len(data) == j.link.received > taken
    assert sent.startswith(data)


def test_a_reset_gives_up_on_a_reader_that_never_reads(rig, monkeypatch):
    monkeypatch.setattr(interface, "DRAIN_TIMEOUT", 0.1)
    j = rig.join()
    send_until_stalled(j.server)
    reset(j.server)
    j.wait()
    assert not read_to_end(j.client)[1]
    after = rig.join()  # must not inherit the bytes that were stranded in a pipe
    with ThreadPoolExecutor(1) as pool:
        pool.submit(send_all_and_eof, after.server, BULK)
        assert read_to_end(after.client) == (BULK, True)


def test_a_reset_after_a_half_close_ends_the_link(rig):
    j = rig.join()
    j.client.shutdown(socket.SHUT_WR)
    assert read_to_end(j.server) == (b"", True)
    reset(j.client)
    j.wait()
    with pytest.raises(ConnectionError):
        j.server.send(b"late")


def test_a_stalled_reader_stops_the_reading_and_nothing_else(rig):
    j = rig.join()
    sent = send_until_stalled(j.client)
    assert j.link.sent < len(sent)
    j.server.sendall(b"back")
    assert j.client.recv(9) == b"back"
    for other in [rig.join(b"x") for _ in range(4)]:
        assert other.server.recv(9) == b"x"
    j.client.shutdown(socket.SHUT_WR)
    assert read_to_end(j.server) == (sent, True)


def test_urgent_data_does_not_stall_or_cut_the_stream(rig):
    j = rig.join()

    def send():
        j.client.sendall(BULK)
        j.client.send(b"!", socket.MSG_OOB)
        send_all_and_eof(j.client, b"after")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        assert read_to_end(j.server) == (BULK + b"after", True)


def test_closing_a_link_resets_both_sides(rig):
    j = rig.join(b"x")
    assert j.server.recv(1) == b"x"
    rig.call(j.link.close)
    rig.call(j.link.close)
    assert read_to_end(j.client) == read_to_end(j.server) == (b"", False)
    j.wait()
    assert j.link.sent == 1


def test_closing_the_relay_resets_present_and_later_links(rig):
    present = rig.join()
    rig.call(rig.relay.close)
    for j in present, rig.join():
        assert read_to_end(j.client) == read_to_end(j.server) == (b"", False)


def test_both_sockets_get_keepalive_and_nodelay(rig):
    pairs = rig.pair(), rig.pair()
    copies = [rig.stack.enter_context(inner.dup()) for _, inner in pairs]
    assert Joined(rig, *pairs, b"x").server.recv(1) == b"x"
    for copy in copies:
        assert copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_close_racing_with_every_other_end_leaves_nothing(rig):
    choose = random.Random(1).choice
    for _ in range(200):
        j = rig.join(b"x" * choose([0, 1, 100_000]))
        choose([reset, socket.socket.close])(j.client)
        choose([reset, socket.socket.close])(j.server)
        if choose([True, False]):
            rig.loop.call_soon_threadsafe(j.link.close)
    eventually(lambda: all(j.done_in for j in rig.joined))


def test_bulk_goes_on_when_descriptors_run_out(rig):
    import resource

    j = rig.join()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    pairs = rig.pair(), rig.pair()
    with ThreadPoolExecutor(1) as pool:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            assert Joined(rig, *pairs, b"x").server.recv(1) == b"x"
            pool.submit(send_all_and_eof, j.client, BULK)
            assert read_to_end(j.server) == (BULK, True)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
