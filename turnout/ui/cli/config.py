"""`config`: the file as a whole, and its encryption."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Annotated, TypeVar

import typer

from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.paths import state_dir
from turnout.config.references import refuse_unseen_files
from turnout.config.source import Content, Source, decode_source, read_content, read_source
from turnout.config.store import ConfigStore
from turnout.control import routes
from turnout.control.client import ControlClient
from turnout.control.messages import Applied, KeyMessage, NewConfigText, UnsavedText
from turnout.core.errors import BadInput, Failure
from turnout.storage.encryption import UNSAVED
from turnout.storage.files import unused_name, write_atomically
from turnout.storage.keys import keychain, service_key_file
from turnout.storage.private import is_encrypted
from turnout.storage.sealing import Key, Kind, SealError
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

# FOLDED:
# `config edit`: the user's editor, on a private copy of the configuration.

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
            if not sys.stdin.isatty():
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


app = new_app()
config = new_app(help="Edit, encrypt or find the configuration file.")
app.add_typer(config, name="config")


@config.command(cls=Command, epilog=examples("turnout config path"))
def path(ctx: typer.Context) -> None:
    """Print which file commands use."""
    invocation = Invocation(ctx)
    if invocation.json:
        _report(invocation, "", [])
    else:
        output.say(str(invocation.config_path))


@config.command(cls=Command, epilog=examples("turnout config edit", "turnout config edit --resume"))
def edit(
    ctx: typer.Context,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with an edit that was not saved.")
    ] = False,
) -> None:
    """Edit the file in $VISUAL or $EDITOR, validate it and reload a running daemon."""

    edit_config(Invocation(ctx), resume)


@config.command(
    cls=Command,
    epilog=examples(
        "turnout config encrypt",
        "turnout config encrypt --passphrase",
        "turnout config encrypt --key-file /media/stick/turnout.key",
    ),
)
def encrypt(
    ctx: typer.Context,
    passphrase: Annotated[
        bool, typer.Option("--passphrase", help="Ask for a passphrase at the terminal.")
    ] = False,
    keyring: Annotated[
        bool, typer.Option("--keyring", help="Keep a new key in the system keyring.")
    ] = False,
) -> None:
    """Encrypt the file, its copies of WireGuard files and what Turnout has learned.

    The key goes to the system keyring, unless a passphrase or a key file is given. A key file
    that does not exist is made.
    """
    from turnout.storage import encryption

    invocation = Invocation(ctx)
    file = invocation.config_path
    if passphrase and keyring:
        raise BadInput("--passphrase and --keyring exclude each other: pick one")
    if (
        passphrase
        or keyring
        or keychain.key_file
        or keychain.passphrase
        or keychain.passphrase_file
    ):
        invocation.require_file("whoever chooses the key can read every secret")
    elif invocation.needs_daemon():
        applied = invocation.client.call(routes.ENCRYPT)
        _report(invocation, f"{applied.summary[0]}.", applied.warnings, encrypted=True)
        return
    with _daemon_or_its_lock(invocation) as is_live:
        if key := _existing(file).key:
            headline = f"{file} is already encrypted; to change its key, decrypt it first."
            is_new = False
        else:
            invocation.load()
            (key, place), is_new = _new_key(file, passphrase, keyring), True
            headline = f"Encrypted {file} with {place}. Without it, nothing can be recovered."
        if is_live:
            applied = invocation.client.call(routes.ENCRYPT_WITH_KEY, _message_of(key))
            stored, warnings = applied.summary[0], applied.warnings
        else:
            stored = f"The service reads the key from {service_key_file(file)}"
            warnings = encryption.encrypt(file, state_dir(), key)
    if is_new and service_key_file(file):
        headline += f" {stored}."
    _report(invocation, headline, warnings)


@config.command(cls=Command, epilog=examples("turnout config decrypt"))
def decrypt(ctx: typer.Context) -> None:
    """Turn the file, and all that was encrypted with it, back into plain text."""
    from turnout.storage import encryption

    invocation = Invocation(ctx)
    file = invocation.config_path
    invocation.require_file("decrypting needs the key")
    with _daemon_or_its_lock(invocation) as is_live:
        headline = f"Decrypted {file}."
        if (key := _existing(file).key) is None:
            headline, warnings = f"{file} is not encrypted.", list[str]()
        elif is_live:
            warnings = invocation.client.call(routes.DECRYPT, _message_of(key)).warnings
            encryption.remove_unused_service_key(file)
        else:
            warnings = encryption.decrypt(file, state_dir())
    _report(invocation, headline, warnings)


@config.command("export-key", cls=Command, epilog=examples("turnout config export-key my.key"))
def export_key(
    ctx: typer.Context, file: Annotated[str, typer.Argument(metavar="FILE", help="A new file.")]
) -> None:
    """Write the key to a file that works as a --key-file or a systemd credential."""
    invocation = Invocation(ctx)
    invocation.require_file("the key opens every secret")
    if (key := _existing(invocation.config_path).key) is None:
        raise BadInput(f"{invocation.config_path} is not encrypted")
    if not file or os.path.lexists(file):
        raise BadInput(f"the key needs a new file, and {file!r} is not one")
    write_atomically(Path(file), key.export())
    _report(invocation, f"Wrote the key to {file}.", [])


def _existing(file: Path) -> Source:
    source = read_source(file)
    if not file.exists():
        raise ConfigError.at(file, None, "no such file; `turnout run` writes one")
    return source


def _new_key(file: Path, passphrase: bool, keyring: bool) -> tuple[Key, str]:
    """The key, and in words where it is."""
    fresh = os.urandom(32).hex().encode()
    if keychain.key_file and not (passphrase or keyring):
        if not os.path.lexists(key_file := Path(keychain.key_file).expanduser()):
            write_atomically(key_file, fresh + b"\n")
        elif key_file.samefile(file):
            raise BadInput("the configuration cannot be its own key file")
        return Key.new(Kind.KEY_FILE, keychain.read(keychain.key_file)), f"the key in {key_file}"
    if not keyring and (passphrase or keychain.passphrase or keychain.passphrase_file):
        return Key.new(Kind.PASSPHRASE, keychain.new_passphrase(file)), "your passphrase"
    if not keyring and service_key_file(file):
        return Key.new(Kind.KEY_FILE, fresh), "a new key"
    from turnout.storage import keys

    key = Key.new(Kind.KEYRING, fresh)
    try:
        keys.store(key, keychain.keyring_seconds)
    except SealError as error:
        raise Failure(
            f"{error}, so nothing was encrypted. Choose --passphrase (or $TURNOUT_PASSPHRASE, "
            "--passphrase-file) or --key-file FILE"
        ) from None
    return key, "a key in the system keyring"


def _message_of(key: Key) -> KeyMessage:
    return KeyMessage(key.header.encode(), key.export().decode())


@contextmanager
def _daemon_or_its_lock(invocation: Invocation) -> Iterator[bool]:
    """True if the daemon runs this file. It must then convert the files, since it writes them."""
    from turnout.control.instance import running_pid, sole_instance

    if not (pid := running_pid(state_dir())):
        with sole_instance(state_dir()):
            yield False
    elif invocation.own_daemon():
        yield True
    else:
        raise Failure(
            f"a daemon (pid {pid}) is starting, or uses the state folder for another file, so "
            "nothing was changed: stop it, and run this again"
        )


def _report(
    invocation: Invocation, headline: str, warnings: list[str], encrypted: bool | None = None
) -> None:
    file = invocation.config_path
    if invocation.json:
        if encrypted is None:
            encrypted = _is_encrypted(invocation)
        output.say_json({"config": str(file), "encrypted": encrypted, "warnings": warnings})
    else:
        output.say(headline)
    output.warn(*warnings)


def _is_encrypted(invocation: Invocation) -> bool | None:
    """None if this user cannot tell."""
    if not invocation.is_closed:
        return is_encrypted(invocation.config_path)
    if invocation.own_daemon_if_reachable():
        return invocation.client.call(routes.SETUP).encrypted
    return None
