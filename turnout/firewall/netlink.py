"""What the hand-packed netfilter messages and their sockets have in common."""

import ctypes
import socket
import struct
from collections.abc import Sequence

NETFILTER = 12
NESTED = 0x8000
REQUEST, CREATE = 0x1, 0x400
_SO_ATTACH_FILTER = 26


def netfilter_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETFILTER)


def attach_filter(listener: socket.socket, steps: Sequence[tuple[int, int, int, int]]) -> None:
    """Each step is a classic BPF instruction: its code, its two jumps and its constant."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at + 4 <= len(data):
        size, kind = struct.unpack_from("=HH", data, at)
        found[kind & ~NESTED] = data[at + 4 : at + size]
        at += max(4, (size + 3) & ~3)
    return found
