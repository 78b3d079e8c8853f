"""Where a set comes from, and compiling it with no cache."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from turnout.lists import geodata
from turnout.lists.model import ListError, Loaded, MissingCategory, Report

MAX_LIST_BYTES = 128 << 20
TINY_FILE_BYTES = 4096  # compiled as quickly as it could be fetched from a cache


class Source(NamedTuple):
    path: str
    format: str | None = None  # `geosite`, `geoip`, `asn`, or one of `formats.READERS`
    category: str | None = None  # of a geodata file


class Identity(NamedTuple):
    """Differs whenever the file's contents do."""

    size: int
    stamp: str


def identify(source: Source) -> Identity:
    with _reporting(source.path):
        found = os.stat(source.path)
        if not stat.S_ISREG(found.st_mode):
            raise ValueError("not a regular file")
        if found.st_size > TINY_FILE_BYTES:
            stamp = f"{found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}"
        else:  # it can be written twice within one tick of the file system's clock
            with open(source.path, "rb") as file:
                stamp = hashlib.sha256(file.read(TINY_FILE_BYTES)).hexdigest()
    return Identity(found.st_size, stamp)


def bytes_to_compile(source: Source, identity: Identity) -> int:
    if source.format is None or source.category is None:
        return identity.size
    return geodata.category_size(source.path, source.format, source.category)


def compile_source(source: Source) -> Loaded:
    from turnout.lists.formats import read_list

    if source.format is not None and source.category is not None:
        return geodata.compile_category(source.path, source.format, source.category)
    with _reporting(source.path):
        with open(source.path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_LIST_BYTES:
                raise ValueError(f"larger than the limit of {MAX_LIST_BYTES >> 20} MB")
            data = file.read()
        format, parsed = read_list(data, source.format)
        return Loaded(parsed.compile(), Report(format, parsed.skipped))


@contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ListError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ListError(f"{path}: {error}", isinstance(error, MissingCategory)) from None
