"""`config edit`: the user's editor, on a private copy of the configuration."""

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

from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.encryption import UNSAVED
from turnout.config.errors import ConfigError
from turnout.config.files import unused_name, write_atomically
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.source import Content, decode_source, read_content
from turnout.config.store import ConfigStore
from turnout.control.messages import Applied
from turnout.core.errors import BadInput, Failure
from turnout.ui.cli import output
from turnout.ui.cli.invocation import Invocation

_USUAL_EDITORS = ("editor", "nano", "vi", "notepad")


def edit_config(invocation: Invocation, resume: bool) -> None:
    path, editor = invocation.config_path, _editor()
    unsaved = path.with_name(path.name + UNSAVED)
    if resume and not unsaved.exists():
        raise BadInput(f"there is no edit to resume: {unsaved} does not exist")
    if unsaved.exists() and not resume:
        output.warn(f"{unsaved} holds an edit that was not saved; --resume goes on with it")
    before = read_content(path)
    with _private_copy(read_content(unsaved).data if resume else before.data) as copy:
        try:
            config = _edit_until_valid(editor, copy, path)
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


def _edit_until_valid(editor: list[str], copy: Path, path: Path) -> Config:
    while True:
        with _handling({signal.SIGINT: lambda *_: None}):  # Ctrl-C is the editor's to answer
            status = subprocess.call([*editor, str(copy)])
        if status:
            raise Failure(f"the editor ended with status {status}; {path} is unchanged")
        try:
            config = parse_config(decode_source(copy.read_bytes(), path).text, path)
            build_classifier(config)
        except ConfigError as error:
            if not sys.stdin.isatty():
                raise
            output.error(str(error))
            output.hint("Edit again? [Y/n]")
            answer = sys.stdin.readline()
            if not answer or answer.strip().lower().startswith("n"):
                raise BadInput(f"{path} is unchanged") from None
        else:
            return config


def _keep(copy: Path, before: Content, unsaved: Path, may_replace: bool) -> None:
    """Work that was not saved stays, as encrypted as the configuration."""
    if not copy.is_file() or (data := copy.read_bytes()) == before.data:
        return
    if unsaved.exists() and not may_replace:
        unsaved.rename(unused_name(unsaved.parent, unsaved.name))
    write_atomically(unsaved, before.key.seal(data) if before.key else data)
    output.hint(
        f"Your edit is kept in {unsaved}. `turnout config edit --resume` goes on with it, and "
        "saving it then replaces any change made meanwhile."
    )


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
