"""Windows shortcuts (.lnk), in the Shell Link binary format."""

import ntpath
import struct
from dataclasses import dataclass

from turnout.apps.discovery.scan import Broken

_HEADER_SIZE = 0x4C
_MAGIC = bytes.fromhex("4c0000000114020000000000c000000000000046")
_HAS_ID_LIST, _HAS_LINK_INFO, _IS_UNICODE = 0x01, 0x02, 0x80
_STRINGS = {"name": 0x04, "relative": 0x08, "folder": 0x10, "arguments": 0x20, "icon": 0x40}
_ENVIRONMENT_BLOCK = struct.pack("<II", 0x314, 0xA0000001)


@dataclass(frozen=True, slots=True)
class Shortcut:
    target: str  # may be empty, relative to the shortcut, or hold %VARIABLES%
    arguments: str
    icon: str


def parse(data: bytes) -> Shortcut:
    if not data.startswith(_MAGIC) or len(data) < _HEADER_SIZE:
        raise Broken("not a Windows shortcut")
    try:
        return _parse(data)
    except struct.error:
        raise Broken("the shortcut is cut short") from None


def _parse(data: bytes) -> Shortcut:
    (flags,) = struct.unpack_from("<I", data, len(_MAGIC))
    at, target = _HEADER_SIZE, ""
    if flags & _HAS_ID_LIST:
        at += 2 + struct.unpack_from("<H", data, at)[0]
    if flags & _HAS_LINK_INFO:
        (size,) = struct.unpack_from("<I", data, at)
        target = _local_path(struct.unpack_from(f"{size}s", data, at)[0])
        at += size
    width, encoding = (2, "utf-16-le") if flags & _IS_UNICODE else (1, "cp1252")
    strings = dict.fromkeys(_STRINGS, "")
    for name, flag in _STRINGS.items():
        if flags & flag:
            size = struct.unpack_from("<H", data, at)[0] * width
            (raw,) = struct.unpack_from(f"{size}s", data, at + 2)
            strings[name] = raw.decode(encoding, "replace")
            at += 2 + size
    if not target and (block := data.find(_ENVIRONMENT_BLOCK, at)) >= 0:
        target = _text(data, block + 8 + 260, "utf-16-le")
    return Shortcut(target or strings["relative"], strings["arguments"], strings["icon"])


def _local_path(info: bytes) -> str:
    header_size, flags, _, base, _, suffix = struct.unpack_from("<6I", info, 4)
    if not flags & 1:
        return ""  # on a network share
    encoding = "cp1252"
    if header_size >= 0x24:
        base, suffix = struct.unpack_from("<2I", info, 28)
        encoding = "utf-16-le"
    start, end = _text(info, base, encoding), _text(info, suffix, encoding) if suffix else ""
    return ntpath.join(start, end) if end else start


def _text(data: bytes, at: int, encoding: str) -> str:
    return data[at:].decode(encoding, "replace").partition("\0")[0]
