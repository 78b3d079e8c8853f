"""Asks the kernel which tables it holds and how large their sets are.

libnftables reads every element of every set to answer either, and the kernel takes time in the
square of a set's size to list it.
"""

import errno
import os
import struct
from collections.abc import Iterator

from turnout.firewall.libnftables import NftError
from turnout.firewall.netlink import REQUEST, attribute, attributes, netfilter_socket

MAX_LISTED = 1000

_NFTABLES, _INET, _DUMP = 10, 1, 0x300
_ERROR, _DONE = 2, 3
_GET_TABLE, _GET_SET, _GET_ELEMENTS = 1, 10, 13
_TABLE, _SET, _ELEMENTS, _COUNT = 1, 2, 3, 20
_FLAGS, _INTERVAL_END = 3, 1


def has_table(table: str) -> bool:
    return bool(list(_ask(_GET_TABLE, _named(_TABLE, table))))


def set_size(table: str, name: str) -> int | None:
    """Of addresses or ranges; 0 for a missing set. None if large, on an older kernel."""
    which, size = _named(_TABLE, table) + _named(_SET, name), 0
    for reply in _ask(_GET_ELEMENTS, which, _DUMP):
        size += _count(reply.get(_ELEMENTS, b""))
        if size > MAX_LISTED:
            # The kernel's own count includes what expired within the last second or so.
            count = next(_ask(_GET_SET, which), {}).get(_COUNT)
            return None if count is None else int.from_bytes(count)
    return size


def _count(elements: bytes) -> int:
    count = at = 0
    while at < len(elements):
        (size,) = struct.unpack_from("=H", elements, at)
        flags = attributes(elements[at + 4 : at + size]).get(_FLAGS, b"")
        count += not int.from_bytes(flags) & _INTERVAL_END
        at += (size + 3) & ~3
    return count


def _named(kind: int, name: str) -> bytes:
    return attribute(kind, name.encode() + b"\0")


def _ask(kind: int, fields: bytes, flags: int = 0) -> Iterator[dict[int, bytes]]:
    """The attributes of each reply, and none for what does not exist."""
    size, kind = 20 + len(fields), _NFTABLES << 8 | kind
    try:
        with netfilter_socket() as channel:
            channel.send(
                struct.pack("=IHHIIB3x", size, kind, REQUEST | flags, 0, 0, _INET) + fields
            )
            while True:
                batch, at = channel.recv(65536), 0
                while at < len(batch):
                    size, kind = struct.unpack_from("=IH", batch, at)
                    if kind in (_ERROR, _DONE):
                        code = -struct.unpack_from("=i", batch, at + 16)[0]
                        if code not in (0, errno.ENOENT):
                            raise OSError(code, os.strerror(code))
                        return
                    yield attributes(batch[at + 20 : at + size])
                    at += (size + 3) & ~3
                if not flags:
                    return
    except OSError as error:
        raise NftError(f"nftables: {error.strerror}") from None
