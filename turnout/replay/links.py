"""Finds the IP packet in a captured frame."""

from collections.abc import Callable
from typing import NamedTuple

from turnout.ext.packets import Packet, parse
from turnout.replay.capture import Frame

MAX_TAGS = 8
_IP = (b"\x08\x00", b"\x86\xdd")
_VLAN = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_PPPOE, _PPP_IP = b"\x88\x64", (b"\x00\x21", b"\x00\x57")
_ETHERNET_HARDWARE = b"\x00\x01"
_MAX_IP_SIZE = 0xFFFF

_Located = tuple[int, bytes] | None  # where the IP header starts, and the sender's MAC if any


class Seen(NamedTuple):
    packet: Packet
    mac: bytes
    size: int  # of the IP packet on the wire
    missing: int  # the bytes at its end that were not captured, and read as zeros

    @property
    def payload(self) -> bytes:
        return self.packet.payload[: -self.missing or None]


def _behind_tags(data: bytes, kind: bytes, at: int, mac: bytes) -> _Located:
    for _ in range(MAX_TAGS):
        if kind not in _VLAN:
            break
        kind, at = data[at + 2 : at + 4], at + 4
    if kind == _PPPOE and data[at + 6 : at + 8] in _PPP_IP:
        return at + 8, mac
    return (at, mac) if kind in _IP else None


def _ethernet(data: bytes) -> _Located:
    return _behind_tags(data, data[12:14], 14, data[6:12])


def _cooked(data: bytes) -> _Located:
    mac = data[6:12] if data[2:4] == _ETHERNET_HARDWARE else b""
    return _behind_tags(data, data[14:16], 16, mac)


def _cooked_v2(data: bytes) -> _Located:
    mac = data[12:18] if data[8:10] == _ETHERNET_HARDWARE else b""
    return _behind_tags(data, data[:2], 20, mac)


# By the numbers of libpcap's link types.
LINKS: dict[int, Callable[[bytes], _Located]] = {
    1: _ethernet,
    113: _cooked,
    276: _cooked_v2,
    **dict.fromkeys((0, 108), lambda _data: (4, b"")),  # BSD loopback
    **dict.fromkeys((12, 14, 101, 228, 229), lambda _data: (0, b"")),  # raw IP
}


def unwrap(frame: Frame) -> Seen | None:
    """None for what is not IP. Raises `ValueError` for a damaged packet."""
    located = LINKS[frame.link_type](frame.data)
    if located is None:
        return None
    at, mac = located
    data = frame.data[at:]
    if len(data) < 20:
        raise ValueError("no room for an IP header")
    field, uncounted = (4, 40) if data[0] >> 4 == 6 else (2, 0)
    stated = int.from_bytes(data[field : field + 2])
    on_wire = max(frame.wire_size - at, len(data))
    size = length = stated + uncounted
    if not stated and on_wire > uncounted + 6:  # segmentation offload leaves the length unset
        size, length = on_wire, min(on_wire, _MAX_IP_SIZE)
        data = data[:field] + (length - uncounted).to_bytes(2) + data[field + 2 :]
    packet = parse(data.ljust(length, b"\0")) if length <= on_wire else None
    if packet is None:
        raise ValueError("bad headers")
    return Seen(packet, mac, size, max(length - len(data), 0))
