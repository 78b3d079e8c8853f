"""Reads the kernel's whole neighbour table, quickly enough for the event loop."""

import os
import socket
import struct
from collections.abc import Iterator

from turnout.core.addresses import unpack
from turnout.firewall.netlink import attributes

_NEW_NEIGHBOUR, _GET_NEIGHBOUR, _DUMP_REQUEST = 28, 30, 0x301
_ADDRESS, _MAC, _TIMES = 1, 2, 3
_NO_ARP = 0x40  # the state of multicast and loopback entries
_HEADER = struct.Struct("=IHH8x")
_ENTRY = struct.Struct("=B3xiH2x")


def dump() -> Iterator[tuple[str, str, int, float]]:
    """Each host's address, its MAC, its link's index, and the seconds since it was heard."""
    ticks = os.sysconf("SC_CLK_TCK")
    for body in _messages():
        family, link, state = _ENTRY.unpack_from(body)
        if family in (socket.AF_INET, socket.AF_INET6) and not state & _NO_ARP:
            fields = attributes(body[_ENTRY.size :])
            if len(mac := fields.get(_MAC, b"")) == 6:
                confirmed, _used, updated = struct.unpack_from("=III", fields[_TIMES])
                yield unpack(fields[_ADDRESS]), mac.hex(":"), link, min(confirmed, updated) / ticks


def _messages() -> Iterator[bytes]:
    request = _HEADER.pack(_HEADER.size + _ENTRY.size, _GET_NEIGHBOUR, _DUMP_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(request + bytes(_ENTRY.size))
        while True:
            batch, at = kernel.recv(65536, socket.MSG_DONTWAIT), 0  # each read makes the next
            while at < len(batch):
                length, kind, _flags = _HEADER.unpack_from(batch, at)
                if kind != _NEW_NEIGHBOUR:
                    return
                yield batch[at + _HEADER.size : at + length]
                at += (length + 3) & ~3
