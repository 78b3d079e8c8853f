"""Compiled sets on disk, one file for each source, mapped into memory where they lie.

An entry is a header, its source's identity and report as JSON, and `RuleSet.to_bytes`. It is
replaced whole and never written in place. Whatever is wrong with one only makes it a miss.
"""

import contextlib
import hashlib
import mmap
import os
import struct
import sys
import tempfile
import time
import zlib
from pathlib import Path

import msgspec

from turnout import __version__
from turnout.core.sets import RuleSet
from turnout.lists.model import Loaded, Report
from turnout.lists.source import Identity, Source, identify

VERSION = 3  # raise it when the layout changes, or what a reader makes of a file
MAX_CACHE_BYTES = 512 << 20
MAX_UNUSED_SECONDS = 30 * 86_400
MAX_DRAFT_SECONDS = 3600

_MAGIC = b"TURNLIST"
_HEADER = struct.Struct("=8sIII")  # magic, version, the label's size and its checksum


class _Label(msgspec.Struct):
    release: str
    identity: Identity
    report: Report


def encode(loaded: Loaded, identity: Identity) -> bytes:
    label = msgspec.json.encode(_Label(__version__, identity, loaded.report))
    header = _HEADER.pack(_MAGIC, VERSION, len(label), zlib.crc32(label))
    return b"".join((header, label, loaded.members.to_bytes()))


def decode(entry: bytes | mmap.mmap, identity: Identity) -> Loaded:
    """Uses `entry` in place. Raises `ValueError` if it is damaged or out of date."""
    if len(entry) < _HEADER.size:
        raise ValueError("cut short")
    magic, version, size, checksum = _HEADER.unpack_from(entry)
    view = memoryview(entry)[_HEADER.size :]
    if (magic, version, checksum) != (_MAGIC, VERSION, zlib.crc32(view[:size])):
        raise ValueError("damaged, or of another version")
    label = msgspec.json.decode(view[:size], type=_Label)
    if (label.release, label.identity) != (__version__, identity):
        raise ValueError("out of date")
    return Loaded(RuleSet.from_buffer(view[size:]), label.report)


def fetch(folder: Path, source: Source, identity: Identity) -> Loaded | None:
    path = _place(folder, source)
    try:
        with open(path, "rb") as file:
            if sys.platform == "win32":  # there a mapped file can be neither replaced nor pruned
                loaded = decode(file.read(), identity)
            else:
                loaded = decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), identity)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as in use
    return loaded


def store(folder: Path, source: Source, identity: Identity, entry: bytes) -> bool:
    """False if it cannot be written, or the source has changed since `identity` was taken."""
    try:
        if identify(source) != identity:
            return False
        descriptor, draft = tempfile.mkstemp(".draft", dir=folder)
    except (OSError, ValueError):
        return False
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(draft, _place(folder, source))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        return False
    return True


def prune(folder: Path) -> None:
    """Deletes what has long gone unused, and the least recently used beyond the size limit."""
    with contextlib.suppress(OSError):
        now, total = time.time(), 0
        files = [(path.lstat(), path) for path in folder.iterdir()]
        for found, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
            total += found.st_size
            lifetime = MAX_DRAFT_SECONDS if path.suffix == ".draft" else MAX_UNUSED_SECONDS
            is_spare = total > MAX_CACHE_BYTES or now - found.st_mtime > lifetime
            if is_spare and path.suffix in (".set", ".draft"):
                path.unlink(missing_ok=True)


def _place(folder: Path, source: Source) -> Path:
    return folder / f"{hashlib.sha256(ascii(tuple(source)).encode()).hexdigest()[:32]}.set"
