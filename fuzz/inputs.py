"""What the targets share: cutting an input up, and buffers that end where they seem to."""

import ctypes
import sys
import tempfile
import zlib
from functools import cache
from pathlib import Path

SEPARATOR = b"\xfe--\xfe"  # unlike a length, it survives an insertion

_TO_TEXT = bytes.__basicsize__ - 1
_poison = None
if sys.platform == "linux":
    _poison = getattr(ctypes.pythonapi, "__asan_poison_memory_region", None)
if _poison:
    _poison.argtypes, _poison.restype = (ctypes.c_void_p, ctypes.c_size_t), None
    _allocate = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
        ("PyBytes_FromStringAndSize", ctypes.pythonapi)
    )


def exact(data: bytes | memoryview) -> bytes:
    """A copy whose hidden final NUL is poisoned, so that reading one byte too many is seen."""
    if _poison is None or not data:
        return bytes(data)
    copy = _allocate(None, len(data))
    ctypes.memmove(id(copy) + _TO_TEXT, bytes(data), len(data))
    _poison(id(copy) + _TO_TEXT + len(data), 1)
    return copy


def split(data: bytes, count: int) -> list[bytes]:
    """Exactly `count` parts."""
    parts = data.split(SEPARATOR, count - 1)
    return parts + [b""] * (count - len(parts))


def joined(*parts: bytes) -> bytes:
    return SEPARATOR.join(parts)


def cuts(data: bytes, count: int = 2) -> list[int]:
    """Rising places within `data`, the last byte's among them, that depend only on it."""
    start = zlib.crc32(data)
    spread = {(start >> 4 * n) % len(data) for n in range(count)} if data else set()
    return sorted(spread | {max(len(data) - 1, 0)})


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="turnout-fuzz-")


def scratch_file(name: str) -> Path:
    return Path(_scratch().name, name)


def check_message(error: Exception) -> None:
    """An error says something, and nothing that a terminal would act on."""
    assert str(error) and str(error).replace("\n", "").isprintable(), ascii(str(error))


def words(text: str) -> list[bytes]:
    return [word.encode() for word in text.split(" ")]


# What passes for a digit, a dot, a letter or a space with some of Python's functions only.
TEXT_WORDS = words("\xb2 \u0663 \u3002 \xdf \u0130 \u212a \u200b \u2028 \x85 \ufeff 99999999999")
YAML_WORDS = words(r"&a *a <<: !!binary !!str --- \ud800 \0 \e [] {} null true 1e999 .nan -1")
