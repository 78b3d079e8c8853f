"""The one way to read and change the configuration file."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from turnout.config.changes import Change, ChangeLog, KeptFile, keep_file
from turnout.config.edits import DropExpired, EditRequest
from turnout.config.errors import StaleRevision
from turnout.config.loader import load_config
from turnout.config.model import Config
from turnout.config.revision import revision_of
from turnout.config.source import (
    Content,
    decode_source,
    read_content,
    read_leniently,
    read_source,
    write_content,
    write_source,
)
from turnout.core.errors import Failure
from turnout.storage.files import make_folder, remove_drafts, write_atomically
from turnout.storage.private import is_encrypted
from turnout.storage.sealing import Key

if sys.platform == "win32":
    from turnout.storage.lock_windows import try_lock
else:
    from turnout.storage.lock_posix import try_lock

__all__ = ["ConfigStore", "Edited", "StaleRevision"]

LOCK_WAIT_SECONDS = 30.0
_LOCK_POLL_SECONDS = 0.005
_EDITED_WHOLE = "Edited the file with `turnout config edit`"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Edited:
    config: Config
    summary: list[str]


class ConfigStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self) -> Config:
        return load_config(self.path)

    def ensure(self) -> bool:
        """Writes the starter unless there is a file, and says whether it did."""
        if os.path.exists(self.path):
            return False
        with self.locked(), self.writing():
            if os.path.exists(self.path):
                return False
            try:
                write_source(self.path, replace(read_source(self.path), stored=None))
            except StaleRevision:
                return False
            return True

    @contextmanager
    def edit(self, request: EditRequest) -> Iterator[Edited]:
        """Yields the validated result, and writes it unless the block raises.

        Entering blocks while another edit is open, even one of this thread.
        """
        from turnout.config.editor import Editor

        if is_encrypted(self.path):
            read_content(self.path)  # nobody should wait for the lock while a passphrase is typed
        with self.locked(), ExitStack() as undo:
            source = read_source(self.path)
            if request.revision not in (None, revision_of(source.text)):
                raise StaleRevision(
                    f"{self.path} has changed since it was read; nothing was edited"
                )
            editor = Editor(source.text, self.path)
            for edit in request.edits:
                editor.apply(edit)
            edited = Edited(*editor.finish())
            result = replace(source, text=editor.text)
            result.encode(self.path)  # an oversized result is refused before it is put to use
            with self.writing():
                remove_drafts(self.path)
                for path, contents in editor.new_lists.items():
                    if not path.exists():  # it is named after its contents
                        write_atomically(path, contents)
                        undo.callback(path.unlink)
            yield edited
            with self.writing():
                for path, text in editor.new_files.items():
                    data = text.encode(errors="replace")
                    write_atomically(path, source.key.seal(data) if source.key else data)
                    undo.callback(path.unlink)
                is_housekeeping = all(isinstance(edit, DropExpired) for edit in request.edits)
                with self.recording(
                    edited.summary,
                    result.text if is_housekeeping else source.text,
                    result.text,
                    source.key,
                    [keep_file(path, self.path) for path in editor.unused_files],
                    [*editor.new_files, *editor.new_lists],
                ):
                    write_source(self.path, result)
                undo.pop_all()
            self.delete_unused(editor.unused_files)

    @contextmanager
    def rewrite(self, text: str, revision: str, running: Config) -> Iterator[Edited]:
        """Like `edit`, for the whole text as `delegated` accepts it. The file may be broken."""
        from turnout.config.redaction import accept_edit

        with self.locked():
            source = read_leniently(self.path)
            if revision != revision_of(source.text):
                raise StaleRevision(f"{self.path} was changed meanwhile; the edit was not saved")
            text, config = accept_edit(text, source.text, running)
            result = replace(source, text=text)
            result.encode(self.path)
            yield Edited(config, [])
            with self.writing(), self.recording([_EDITED_WHOLE], source.text, text, source.key):
                write_source(self.path, result)

    def replace(self, before: Content, data: bytes) -> None:
        """Writes the whole file, unless it no longer holds `before`."""
        with self.locked(), self.writing():
            if (now := read_content(self.path)) != before:
                raise StaleRevision(f"{self.path} was changed meanwhile; the edit was not saved")
            old, new = (decode_source(d, self.path, "replace").text for d in (now.data, data))
            with self.recording([_EDITED_WHOLE], old, new, now.key):
                write_content(self.path, replace(now, data=data))

    @contextmanager
    def recording(
        self,
        summary: list[str],
        before: str,
        after: str,
        key: Key | None,
        files: Iterable[KeptFile | None] = (),
        created: Iterable[Path] = (),
    ) -> Iterator[None]:
        """Notes for `undo` the change that the block writes. The caller holds the lock."""
        kept, changes = list(filter(None, files)), ChangeLog(self.path)
        if before == after and not kept:
            yield
            return
        names = [path.name for path in created]
        record = changes.add(Change(time.time(), summary, before, after, kept, names), key)
        try:
            yield
        except BaseException:
            changes.forget_from(record)
            raise
        try:
            changes.trim()
        except OSError as error:  # the change itself stands
            log.warning("cannot delete the oldest changes of %s: %s", self.path, error.strerror)

    def delete_unused(self, files: Iterable[Path]) -> None:
        for path in files:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:  # the change itself stands
                log.warning("cannot delete %s, which may hold a key: %s", path, error.strerror)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out every other writer that goes through a store."""
        folder = Path(os.path.realpath(self.path)).parent
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        with self.writing():
            make_folder(folder)
            if not os.access(folder, os.W_OK):
                raise Failure(f"cannot write {self.path}: its folder is read-only to this user")
            while (lock := try_lock(folder)) is None:
                if time.monotonic() > deadline:
                    raise Failure(f"cannot write {self.path}: another program keeps it locked")
                time.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            os.close(lock)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Failure(f"cannot write {self.path}: {error.strerror}") from error
