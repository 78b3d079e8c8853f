"""Writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_DRAFT = ".draft"
_OLD_DRAFT_SECONDS = 60
READER_WAIT_SECONDS = 2.0


class FileChanged(Exception):
    """Another program has written the file, or is writing it. The text says which."""


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replaces what `path` points to. Root leaves it to its owner, or to its folder's if new."""
    with _drafted(path, data, mode) as (draft, target):
        _replace(draft, target)


def write_unless_changed(path: Path, data: bytes, expected: bytes | None) -> None:
    """Like `write_atomically`, but raises `FileChanged` unless the file holds `expected`.

    None stands for no file. Text editors take no lock, so the check comes after the slow steps,
    and on Linux it is repeated on the file that was displaced.
    """
    with _drafted(path, data, 0o600) as (draft, target):
        if not _holds(target, expected):
            raise FileChanged("was changed meanwhile")
        try:
            is_done = _create(draft, target) if expected is None else _swap(draft, target, expected)
        except (FileExistsError, FileNotFoundError):
            raise FileChanged("was changed meanwhile") from None
        if not is_done:
            _replace(draft, target, lambda: _holds(target, expected))


def _replace(draft: Path, target: Path, is_unchanged: Callable[[], bool] = lambda: True) -> None:
    """Windows replaces no file that is open, so there it waits for readers and virus scanners."""
    deadline = time.monotonic() + READER_WAIT_SECONDS
    while True:
        try:
            return os.replace(draft, target)
        except PermissionError as error:
            if sys.platform != "win32":
                raise
            if time.monotonic() > deadline:
                cause = "another program keeps it open, or it is read-only"
                raise PermissionError(error.errno, cause, str(target)) from None
        time.sleep(0.02)
        if not is_unchanged():
            raise FileChanged("was changed meanwhile")


@contextlib.contextmanager
def _drafted(path: Path, data: bytes, mode: int) -> Iterator[tuple[Path, Path]]:
    """Yields a synced copy of `data` and the file that it is to replace, and cleans up."""
    import tempfile

    target = Path(os.path.realpath(path))
    make_folder(target.parent)
    descriptor, draft = tempfile.mkstemp(_DRAFT, f".{target.name}.", target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            # By descriptor: the folder's owner could swap the name for a link.
            if sys.platform != "win32":
                os.fchmod(descriptor, mode)
            _copy_owner(target if target.exists() else target.parent, descriptor)
            os.fsync(descriptor)
        yield Path(draft), target
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    _sync_folder(target.parent)


def _holds(path: Path, expected: bytes | None) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(expected or b"") + 1) == expected
    except FileNotFoundError:
        return expected is None


def _create(draft: Path, target: Path) -> bool:
    """Gives the draft a name that must be free. False where there are no hard links."""
    try:
        os.link(draft, target)
    except FileExistsError:
        raise
    except OSError:
        return False
    return True


def _swap(draft: Path, target: Path, expected: bytes) -> bool:
    """Exchanges the files, and undoes that if the old one has changed. False if unsupported."""
    if sys.platform != "linux":
        return False
    from turnout.storage import exchange_linux

    ours = draft.read_bytes()
    if not exchange_linux.exchange(draft, target):
        return False
    try:
        # In this order: once it has no writer and no name, nothing can change it.
        if exchange_linux.has_writer(draft):
            raise FileChanged("is being written by another program")
        if not _holds(draft, expected):
            raise FileChanged("was changed meanwhile")
    except BaseException:
        kept = unused_name(target.parent, f"{target.name}.unsaved")
        draft.rename(kept)  # drafts get deleted
        with contextlib.suppress(FileNotFoundError):
            exchange_linux.exchange(kept, target)
        if exchange_linux.has_writer(kept) or not _holds(kept, ours):
            raise FileChanged(f"was saved twice meanwhile, and one version is in {kept}") from None
        kept.unlink()
        raise
    return True


def remove_drafts(path: Path) -> None:
    """Deletes what writers of `path` left when they were killed."""
    import glob

    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(f".{glob.escape(target.name)}.*{_DRAFT}"):
        draft.unlink(missing_ok=True)


def remove_old_drafts(folder: Path) -> None:
    """For files with no lock: a draft that nobody has touched for a while has lost its writer."""
    for draft in folder.glob(f".*{_DRAFT}"):
        with contextlib.suppress(OSError):
            if time.time() - draft.lstat().st_mtime > _OLD_DRAFT_SECONDS:
                draft.unlink()


def make_folder(folder: Path) -> None:
    """Makes a private folder and its parents. Root gives each to the owner of the one above."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    _copy_owner(folder.parent, folder)


def unused_name(folder: Path, stem: str) -> Path:
    paths = (folder / (f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _copy_owner(source: Path, target: Path | int) -> None:
    if sys.platform != "win32" and os.geteuid() == 0:
        owner = source.stat()
        if owner.st_uid or owner.st_gid:
            os.chown(target, owner.st_uid, owner.st_gid, follow_symlinks=isinstance(target, int))


def _sync_folder(folder: Path) -> None:
    # The file is already in place, and not every file system can sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
