"""Writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import glob
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

_DRAFT = ".draft"
_OLD_DRAFT_SECONDS = 60


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replaces what `path` points to. Root leaves it to its owner, or to its folder's if new."""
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
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    _sync_folder(target.parent)


def remove_drafts(path: Path) -> None:
    """Deletes what writers of `path` left when they were killed."""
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
