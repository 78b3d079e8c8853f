"""Reads the frames of a pcap or pcapng file, and finds the IP packet in each.

It uses scapy's raw readers, which dissect nothing.
"""

import gzip
import logging
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

from turnout.core.errors import BadInput, Failure
from turnout.ext.packets import Packet, parse

MAX_RECORD = 16 << 20
MAX_FRAME = 1 << 17
MAX_INTERFACES = 4096
_GZIP = b"\x1f\x8b"
_NEW_SECTION = b"\x0a\x0d\x0d\x0a"
_CUT_SHORT = "is cut short"

MAX_TAGS = 8
_IP = (b"\x08\x00", b"\x86\xdd")
_VLAN = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_PPPOE, _PPP_IP = b"\x88\x64", (b"\x00\x21", b"\x00\x57")
_ETHERNET_HARDWARE = b"\x00\x01"
_MAX_IP_SIZE = 0xFFFF


class Frame(NamedTuple):
    time: float | None  # pcapng's simple blocks have none
    link_type: int
    data: bytes
    wire_size: int


class _Records:
    """Watches scapy's reads, since it takes a damaged file for one that has ended."""

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        self.start: bytes | None = None  # the first read of the current record
        self.damage: str | None = None

    def read(self, size: int) -> bytes:
        if size > MAX_RECORD:
            self.damage = f"has a record of over {MAX_RECORD >> 20} MiB"
            raise EOFError
        try:
            data = self._file.read(size)
        except (EOFError, zlib.error, OSError) as error:
            self.damage = _CUT_SHORT if isinstance(error, EOFError) else f"is damaged ({error})"
            raise EOFError from None
        if len(data) < size and (data or self.start is not None):
            self.damage = _CUT_SHORT
        if self.start is None:
            self.start = data
        return data


class Capture:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None  # why the frames ended before the file did

    def __iter__(self) -> Iterator[Frame]:
        try:
            from scapy.error import Scapy_Exception
            from scapy.utils import RawPcapNgReader, RawPcapReader
        except ImportError:
            raise Failure("replay needs scapy: pip install 'turnout[replay]'") from None
        logging.getLogger("scapy.runtime").setLevel(logging.CRITICAL)
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise BadInput(f"{self.path}: {error.strerror}") from None
        with file:
            if not (head := file.peek(2)):
                raise BadInput(f"{self.path}: the file is empty, so it is no capture")
            records = _Records(gzip.GzipFile(fileobj=file) if head[:2] == _GZIP else file)
            try:
                reader = RawPcapReader(records)
            except (Scapy_Exception, EOFError, AttributeError):  # the last: gzip within gzip
                raise BadInput(
                    f"{self.path}: not a pcap or pcapng capture; `tcpdump -w FILE` writes one"
                ) from None
            read = _next_block if isinstance(reader, RawPcapNgReader) else _next_record
            while True:
                records.start = None
                try:
                    frame = read(reader, records)
                except (Scapy_Exception, EOFError):
                    self.damage = records.damage or ("is damaged" if records.start else None)
                    return
                if records.damage:
                    self.damage = records.damage
                    return
                if frame is not None:
                    yield frame


def _next_record(reader: Any, _records: _Records) -> Frame:
    data, about = reader._read_packet(MAX_FRAME)
    time = about.sec + about.usec / (1e9 if reader.nano else 1e6)
    return Frame(time, reader.linktype & 0xFFFF, data, about.wirelen)


def _next_block(reader: Any, records: _Records) -> Frame | None:
    packet = reader._read_block(MAX_FRAME)
    if packet is None:
        if records.start == _NEW_SECTION:  # it numbers its interfaces afresh, which scapy misses
            reader.interfaces.clear()
            reader.process_information.clear()
        if len(reader.interfaces) + len(reader.process_information) > MAX_INTERFACES:
            records.damage = f"describes over {MAX_INTERFACES} interfaces and processes"
        return None
    data, about = packet
    time = None if about.tshigh is None else (about.tshigh << 32 | about.tslow) / about.tsresol
    return Frame(time, about.linktype, data, about.wirelen)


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
