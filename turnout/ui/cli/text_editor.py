"""`config edit`: runs the user's editor on a private copy of the configuration."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import TypeVar

from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.encryption import UNSAVED
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.references import refuse_unseen_files
from turnout.config.source import Content, decode_source, read_content
from turnout.config.store import ConfigStore
from turnout.control import routes
from turnout.control.client import ControlClient
from turnout.control.messages import Applied, NewConfigText, UnsavedText
from turnout.core.errors import BadInput, Failure
from turnout.core.terminal import is_terminal
from turnout.storage.files import unused_name, write_atomically
from turnout.ui.cli import output
from turnout.ui.cli.invocation import Invocation

_USUAL_EDITORS = ("editor", "nano", "vi", "notepad")
_HOW_TO_RESUME = (
    "`turnout config edit --resume` goes on with it, and saving it then replaces any change made "
    "meanwhile."
)

T = TypeVar("T")


def edit_config(invocation: Invocation, resume: bool) -> None:
    if invocation.needs_daemon():
        _edit_through_daemon(invocation, _editor(), resume)
    else:
        _edit_file(invocation, _editor(), resume)


def _edit_file(invocation: Invocation, editor: list[str], resume: bool) -> None:
    path = invocation.config_path

    def validate(data: bytes) -> Config:
        text = decode_source(data, path).text
        refuse_unseen_files(text, path)
        build_classifier(config := parse_config(text, path))
        return config

    unsaved = path.with_name(path.name + UNSAVED)
    if resume and not unsaved.exists():
        raise BadInput(f"there is no edit to resume: {unsaved} does not exist")
    if unsaved.exists() and not resume:
        output.warn(f"{unsaved} holds an edit that was not saved; --resume goes on with it")
    before = read_content(path)
    with _private_copy(read_content(unsaved).data if resume else before.data) as copy:
        try:
            config = _edit_until_accepted(editor, copy, path, validate)
            if changed := copy.read_bytes() != before.data:
                ConfigStore(path).replace(before, copy.read_bytes())
        except BaseException:
            _keep(copy, before, unsaved, may_replace=resume)
            raise
    if resume:
        unsaved.unlink(missing_ok=True)
    if changed and invocation.own_daemon():
        try:
            applied = invocation.client.reload()
        except (BadInput, Failure) as error:
            raise Failure(f"saved {path}, but the daemon keeps its old rules: {error}") from None
        invocation.report(applied, f"Updated {path}; in effect now.", live=True)
        return
    applied = Applied(config=str(path), revision=config.revision, warnings=config_warnings(config))
    updated = f"Updated {path}; in effect at the next `turnout run`."
    invocation.report(applied, updated if changed else f"{path} is unchanged.", live=False)


def _edit_through_daemon(invocation: Invocation, editor: list[str], resume: bool) -> None:
    """The daemon hides the secrets, validates the result, puts it into effect and saves it."""
    path, client = invocation.config_path, invocation.client
    before, spare = client.call(routes.CONFIG), _spare_file()
    unsaved = spare.read_bytes() if spare.exists() else (before.unsaved or "").encode()
    if resume and not unsaved:
        raise BadInput("there is no edit to resume")
    if unsaved and not resume:
        output.warn("an earlier edit of yours was not saved; --resume goes on with it")

    def save(data: bytes) -> Applied | None:
        if (text := decode_source(data, path).text) != before.text:
            return client.call(routes.SAVE_CONFIG, NewConfigText(text, before.revision))
        if not (report := client.call(routes.CHECK_CONFIG)).valid:
            raise BadInput("\n".join(report.errors))
        return None

    with _private_copy(unsaved if resume else before.text.encode()) as copy:
        try:
            applied = _edit_until_accepted(editor, copy, path, save)
        except BaseException:
            if copy.is_file() and (data := copy.read_bytes()) != before.text.encode():
                if unsaved and not resume:
                    earlier = unused_name(spare.parent, f"{spare.name}.old")
                    write_atomically(earlier, unsaved)
                    output.hint(f"Your earlier edit is now in {earlier}.")
                _keep_with_daemon(client, data, spare)
            raise
    if resume:
        spare.unlink(missing_ok=True)
        client.call(routes.KEEP_UNSAVED, UnsavedText(None))
    if applied is None:
        unchanged = Applied(config=str(path), revision=before.revision)
        invocation.report(unchanged, f"{path} is unchanged.", live=False)
    else:
        invocation.report(applied, f"Updated {path}; in effect now.", live=True)


def _spare_file() -> Path:
    """For an edit that the daemon cannot keep."""
    import platformdirs

    return platformdirs.user_state_path("turnout", appauthor=False) / f"service.yaml{UNSAVED}"


def _keep_with_daemon(client: ControlClient, data: bytes, spare: Path) -> None:
    """There it is as encrypted as the configuration."""
    try:
        client.call(routes.KEEP_UNSAVED, UnsavedText(data.decode()))
    except (BadInput, Failure, UnicodeError):
        write_atomically(spare, data)
        output.hint(f"Your edit is kept in {spare}. {_HOW_TO_RESUME}")
    else:
        spare.unlink(missing_ok=True)
        output.hint(f"The daemon keeps your edit. {_HOW_TO_RESUME}")


def _editor() -> list[str]:
    chosen = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip()
    if not chosen:
        if found := next(filter(shutil.which, _USUAL_EDITORS), None):
            return [found]
        raise Failure("there is no editor: set $VISUAL or $EDITOR")
    if shutil.which(chosen):  # a path with spaces
        return [chosen]
    if sys.platform == "win32":
        return shlex.split(chosen, posix=False)
    return ["/bin/sh", "-c", f'{chosen} "$@"', "editor"]


def _edit_until_accepted(
    editor: list[str], copy: Path, path: Path, accept: Callable[[bytes], T]
) -> T:
    while True:
        with _handling({signal.SIGINT: lambda *_: None}):  # Ctrl-C is the editor's to answer
            status = subprocess.call([*editor, str(copy)])
        if status:
            raise Failure(f"the editor ended with status {status}; {path} is unchanged")
        try:
            return accept(copy.read_bytes())
        except BadInput as error:
            if not is_terminal(sys.stdin):
                raise
            output.error(str(error))
            output.hint("Edit again? [Y/n]")
            answer = sys.stdin.readline()
            if not answer or answer.strip().lower().startswith("n"):
                raise BadInput(f"{path} is unchanged") from None


def _keep(copy: Path, before: Content, unsaved: Path, may_replace: bool) -> None:
    """Work that was not saved stays, as encrypted as the configuration."""
    if not copy.is_file() or (data := copy.read_bytes()) == before.data:
        return
    if unsaved.exists() and not may_replace:
        unsaved.rename(unused_name(unsaved.parent, unsaved.name))
    write_atomically(unsaved, before.key.seal(data) if before.key else data)
    output.hint(f"Your edit is kept in {unsaved}. {_HOW_TO_RESUME}")


@contextlib.contextmanager
def _private_copy(data: bytes) -> Iterator[Path]:
    """In a folder of its own, so that the editor's swap and backup files go with it."""
    in_memory = (os.environ.get("XDG_RUNTIME_DIR"), "/dev/shm")
    place = next((each for each in in_memory if each and os.access(each, os.W_OK)), None)
    endings = (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))
    with (
        _handling(dict.fromkeys(endings, signal.default_int_handler)),
        tempfile.TemporaryDirectory(prefix="turnout-", dir=place) as folder,
    ):
        write_atomically(copy := Path(folder, "config.yaml"), data)
        yield copy


@contextlib.contextmanager
def _handling(handlers: dict[int, Callable[[int, FrameType | None], object]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for number, handler in handlers.items():
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield
