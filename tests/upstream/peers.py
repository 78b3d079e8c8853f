"""Small real servers on loopback, and the steps that the dialer tests share."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest

from turnout.core.protocols import Refused
from turnout.nodes.links import parse_link
from turnout.upstream.manager import Upstreams

LOCAL = "127.0.0.1"


async def to_loopback(name):
    return [LOCAL]


@asynccontextmanager
async def upstreams(links=None, mark=None, bootstrap=to_loopback):
    manager = Upstreams(mark, bootstrap)
    try:
        await manager.apply(nodes_of(links or {}))
        yield manager
    finally:
        await manager.close()


def nodes_of(links):
    return {name: parse_link(link) for name, link in links.items()}


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)


@asynccontextmanager
async def tcp_server(handler=echo, host=LOCAL, port=0):
    tasks = set()

    async def serve(reader, writer):
        tasks.add(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await handler(reader, writer)
        writer.close()

    listener = socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )
    server = await asyncio.start_server(serve, sock=listener)
    try:
        yield listener.getsockname()[1]
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def udp_server(answer=lambda data: data, host=LOCAL, port=0):
    loop = asyncio.get_running_loop()

    def reply():
        data, sender = sock.recvfrom(65535)
        sock.sendto(answer(data), sender)

    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM
    ) as sock:
        sock.bind((host, port))
        loop.add_reader(sock.fileno(), reply)
        try:
            yield sock.getsockname()[1]
        finally:
            loop.remove_reader(sock.fileno())


@contextmanager
def closed_port():
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((LOCAL, 0))
        yield sock.getsockname()[1]


@contextmanager
def silent_port(host=LOCAL, port=0):
    """A listener whose queue is full, so that the kernel ignores further SYNs."""
    with socket.create_server((host, port), backlog=0) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            yield address[1]


async def exchange(sock, message=b"hello"):
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(sock, message)
    return await asyncio.wait_for(loop.sock_recv(sock, 65536), 20)


async def echoes(dialer, host, port):
    with (await dialer.connect([host], port)).socket as sock:
        return await exchange(sock) == b"hello"


@asynccontextmanager
async def datagrams(dialer):
    """Yields a link, and a function that sends on it and returns the next reply."""
    replies = asyncio.Queue()
    link = await dialer.open_datagrams(lambda *reply: replies.put_nowait(reply))

    async def ask(payload, host, port):
        link.send(payload, host, port)
        return await asyncio.wait_for(replies.get(), 10)

    try:
        yield link, ask
    finally:
        link.close()


async def refusal_of(attempt):
    with pytest.raises(Refused) as caught:
        await attempt
    return caught.value


def open_descriptors():
    return len(os.listdir("/dev/fd"))
