"""Hears when links, addresses, routes or rules change, or someone else touches our table."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable, Iterator

from turnout.firewall.netlink import NETFILTER, REQUEST, attach_filter, netfilter_socket
from turnout.firewall.policy import PERSISTENT_TABLE

_NFTABLES_GROUP = 7
# Links; then addresses, routes, rules and settings of IPv4; then the first three of IPv6.
_ROUTING_GROUPS = (1, 5, 7, 8, 24, 9, 11, 19)
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SENDER_OFFSET = 12
_SOL_NETLINK, _JOIN_GROUP, _LEAVE_GROUP = 270, 1, 2
_GET_GENERATION = 10 << 8 | 16
_GENERATION_OFFSET = 24


class Watcher:
    def __init__(self, own_port: int, on_change: Callable[[bool], None]) -> None:
        """`on_change` is told whether the firewall may have been touched."""
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._routing = _subscribe(socket.NETLINK_ROUTE, _ROUTING_GROUPS)
        self._firewall = _subscribe(NETFILTER, (_NFTABLES_GROUP,))
        _ignore_sender(self._firewall, own_port)
        for each in (self._routing, self._firewall):
            self._loop.add_reader(each.fileno(), self._read, each)

    def close(self) -> None:
        for each in (self._routing, self._firewall):
            self._loop.remove_reader(each.fileno())
            each.close()

    @contextlib.contextmanager
    def ignoring_one_transaction(self) -> Iterator[None]:
        """While anyone listens, the kernel spends a page of memory on each element written.

        It counts transactions, so another one in that time still shows.
        """
        before = _generation()
        self._firewall.setsockopt(_SOL_NETLINK, _LEAVE_GROUP, _NFTABLES_GROUP)
        try:
            yield
        finally:
            self._firewall.setsockopt(_SOL_NETLINK, _JOIN_GROUP, _NFTABLES_GROUP)
        if _generation() != before + 1:
            self._on_change(True)

    def _read(self, source: socket.socket) -> None:
        try:
            concerns_us = PERSISTENT_TABLE.encode() in source.recv(65536)
        except BlockingIOError:
            return
        except OSError:  # messages were lost
            concerns_us = True
        if source is self._routing:
            self._on_change(False)
        elif concerns_us:
            self._on_change(True)


def _generation() -> int:
    with netfilter_socket() as channel:
        channel.send(struct.pack("=IHHII4x", 20, _GET_GENERATION, REQUEST, 0, 0))
        generation: int = struct.unpack_from("!I", channel.recv(4096), _GENERATION_OFFSET)[0]
        return generation


def _subscribe(protocol: int, groups: tuple[int, ...]) -> socket.socket:
    listener = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    listener.bind((0, sum(1 << (group - 1) for group in groups)))
    listener.setblocking(False)
    return listener


def _ignore_sender(listener: socket.socket, port: int) -> None:
    """In the kernel, since each of our own set elements would wake the loop."""
    steps = [
        (_LOAD_WORD, 0, 0, _SENDER_OFFSET),
        (_JUMP_IF_EQUAL, 0, 1, socket.ntohl(port)),
        (_RETURN, 0, 0, 0),
        (_RETURN, 0, 0, 0xFFFFFFFF),
    ]
    attach_filter(listener, steps)
