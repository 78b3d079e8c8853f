"""Reads the frames of a pcap or pcapng file with scapy's raw readers, which dissect nothing."""

import gzip
import logging
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

from turnout.core.errors import BadInput, Failure

MAX_RECORD = 16 << 20
MAX_FRAME = 1 << 17
MAX_INTERFACES = 4096
_GZIP = b"\x1f\x8b"
_NEW_SECTION = b"\x0a\x0d\x0d\x0a"
_CUT_SHORT = "is cut short"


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
