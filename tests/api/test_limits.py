import asyncio
import logging
import socket

import uvloop

from turnout.api import server
from turnout.api.server import ByToken
from turnout.control.routes import Document
from turnout.core import log_throttle


def test_a_repeated_warning_is_cut_short_and_others_still_show(caplog, monkeypatch):
    log = logging.getLogger("turnout.test")
    monkeypatch.setattr(caplog.handler, "filters", [log_throttle.Repeats()])
    for number in range(1000):
        log.warning("flood %d", number)
    log.warning("another")
    assert len(caplog.messages) == log_throttle.MAX_REPEATS + 1
    assert "left out" in caplog.messages[-2] and caplog.messages[-1] == "another"


def test_stalled_readers_hold_only_so_much_and_short_replies_go_on():
    size = server.MAX_UNREAD_BYTES // 2 + 1

    async def handle(request):
        body = bytes(size if request.path == "/long" else 1)
        return server.Reply(200, Document("text/plain", body))

    async def scenario():
        listener, writers = socket.create_server(("127.0.0.1", 0)), []

        async def ask(path):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writers.append(writer)
            writer.write(b"GET %s HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer t\r\n\r\n" % path)
            return int((await reader.readline()).split()[1]), reader

        async with asyncio.timeout(10), server.serving(listener, ByToken("t"), handle):
            replies = [await ask(path) for path in (b"/long", b"/long", b"/long", b"/short")]
            assert [status for status, _ in replies] == [200, 200, 503, 200]
            await replies[0][1].readexactly(size)
            while (await ask(b"/long"))[0] != 200:
                await asyncio.sleep(0.01)
            for writer in writers:
                writer.transport.abort()

    uvloop.run(scenario())
