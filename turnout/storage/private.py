"""All private state passes through here, and is sealed exactly when the configuration in use is.

Every error is an OSError, also a missing key or a damaged file.
"""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from turnout.storage.files import unused_name, write_atomically
from turnout.storage.keys import keychain
from turnout.storage.paths import config_path
from turnout.storage.sealing import HEADER_BYTES, Header, Key, SealError, header_of, is_sealed

MAX_PRIVATE_BYTES = 256 << 20
LOG_SUFFIX = ".jsonl"  # such a file grows by appends
_TAG = ".private"
_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)

_chosen_config: Path | None = None
_writing = threading.Lock()
_open_logs: "weakref.WeakSet[PrivateLog]" = weakref.WeakSet()


def use_config(option: Path | None) -> None:
    """Names the configuration in use, if that is not the usual one."""
    global _chosen_config
    _chosen_config = option


def read_private(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_PRIVATE_BYTES)
    with _as_os_error(path):
        if is_sealed(data):
            _key_in_use()  # so that a prompt names the configuration
        return keychain.open(data, path, is_log=LOG_SUFFIX in path.suffixes)


def write_private(path: Path, data: bytes) -> None:
    """Atomic, and for the owner's eyes only."""
    with _writing, _as_os_error(path):
        write_with(_key_in_use(), path, data)


def remove_private(path: Path) -> None:
    with _writing:
        path.unlink(missing_ok=True)
        _tag_of(path).unlink(missing_ok=True)


class PrivateLog:
    """A private file that starts as `data`. Each append is one write, so a kill loses none."""

    def __init__(self, path: Path, data: bytes) -> None:
        self._path = path
        self._appending = threading.Lock()  # its own, so that no append waits for another file
        with _writing, _as_os_error(path):
            self._key = _key_in_use()
            write_with(self._key, path, data)
            self._descriptor: int | None = os.open(path, _APPEND)
            _open_logs.add(self)

    def append(self, data: bytes) -> None:
        with self._appending:
            if self._descriptor is None:
                with _as_os_error(self._path):
                    header = _header_in(self._path)
                    self._key = keychain.unlock(header, self._path) if header else None
                self._descriptor = os.open(self._path, _APPEND)
            record = self._key.record(data) if self._key else data
            if os.write(self._descriptor, record) < len(record):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def close(self) -> None:
        with self.set_down():
            pass

    @contextlib.contextmanager
    def set_down(self) -> Iterator[None]:
        """The file may be replaced meanwhile: the next append takes it as it then is."""
        with self._appending:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None
            yield


@contextlib.contextmanager
def writers_waiting() -> Iterator[None]:
    """Holds back this process's writers while private files are converted under them."""
    with _writing, contextlib.ExitStack() as held:
        for each in list(_open_logs):
            held.enter_context(each.set_down())
        yield


def write_with(key: Key | None, path: Path, data: bytes) -> None:
    """Writes a private file. One that belongs to a key not at hand is set aside first."""
    with contextlib.suppress(FileNotFoundError, SealError):
        if (header := _header_in(path)) and not keychain.held(header):
            path.rename(kept := unused_name(path.parent, f"{path.name}.other-key"))
            import logging  # here, since every command loads this module

            log = logging.getLogger(__name__)
            log.warning("%s was encrypted with another key, and is kept as %s", path, kept)
    tag_private(path)
    write_atomically(path, key.seal(data) if key else data)


def tag_private(path: Path) -> None:
    """An empty file beside it tells encryption and backups that it is private."""
    if not is_private(path):
        write_atomically(_tag_of(path), b"")


def is_private(path: Path) -> bool:
    return os.path.lexists(_tag_of(path))


def private_files(state: Path) -> list[Path]:
    tagged = (tag.with_name(tag.name[1 : -len(_TAG)]) for tag in state.rglob(f".?*{_TAG}"))
    return sorted(path for path in tagged if path.is_file() and not path.is_symlink())


def witness_of(config: Path) -> Path:
    """Holds an encrypted configuration's header, so that its loss is not taken for a new start."""
    real = Path(os.path.realpath(config))
    return real.parent / f".{real.name}.encrypted"


def config_header(config: Path) -> Header | None:
    """None if the configuration is plain. Needs no key."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        try:
            if header := _header_in(config):
                return header
        except SealError:
            if not witness_of(config).exists():
                raise
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return header_of(witness_of(config).read_bytes())
    return None


def is_encrypted(config: Path) -> bool:
    try:
        return config_header(config) is not None
    except SealError:
        return True
    except OSError:
        return False


def _key_in_use() -> Key | None:
    config = config_path(_chosen_config)
    header = config_header(config)
    return keychain.unlock(header, config) if header else None


def _header_in(path: Path) -> Header | None:
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
    return header_of(start) if is_sealed(start) else None


def _tag_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{_TAG}")


@contextlib.contextmanager
def _as_os_error(path: Path) -> Iterator[None]:
    try:
        yield
    except SealError as error:
        raise OSError(errno.EBADMSG, str(error), str(path)) from None
