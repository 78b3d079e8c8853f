"""Reads the kernel's whole neighbour table, quickly enough for the event loop."""

import os
import socket
import struct
from collections.abc import Iterator

from turnout.core.addresses import unpack

_NEW_NEIGHBOUR, _GET_NEIGHBOUR, _DUMP_REQUEST = 28, 30, 0x301
_ADDRESS, _MAC, _TIMES = 1, 2, 3
_NO_ARP = 0x40  # the state of multicast and loopback entries
_HEADER = struct.Struct("=IHH8x")
_ATTRIBUTE = struct.Struct("=HH")
_HEADER_START = struct.Struct("=IH10x")
_ENTRY = struct.Struct("=B3xiH2x")


def dump() -> Iterator[tuple[str, str, int, float]]:
    """Each host's address, its MAC, its link's index, and the seconds since it was heard."""
    ticks = os.sysconf("SC_CLK_TCK")
    for body in _messages():
        family, link, state = _ENTRY.unpack_from(body)
        if family in (socket.AF_INET, socket.AF_INET6) and not state & _NO_ARP:
            fields = dict(_records(body[_ENTRY.size :], _ATTRIBUTE))
            if len(mac := fields.get(_MAC, b"")) == 6:
                confirmed, _used, updated = struct.unpack_from("=III", fields[_TIMES])
                yield unpack(fields[_ADDRESS]), mac.hex(":"), link, min(confirmed, updated) / ticks


def _messages() -> Iterator[bytes]:
    request = _HEADER.pack(_HEADER.size + _ENTRY.size, _GET_NEIGHBOUR, _DUMP_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(request + bytes(_ENTRY.size))
        while True:
            # Each read makes the kernel write the next part, so none waits.
            for kind, body in _records(kernel.recv(65536, socket.MSG_DONTWAIT), _HEADER_START):
                if kind != _NEW_NEIGHBOUR:
                    return
                yield body


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        length, kind = header.unpack_from(data, at)
        yield kind, data[at + header.size : at + length]
        at += (length + 3) & ~3
