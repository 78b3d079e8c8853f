"""`config`: the file as a whole, and its encryption."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from turnout.config.errors import ConfigError
from turnout.config.source import Source, read_source
from turnout.control import routes
from turnout.control.messages import KeyMessage
from turnout.core.errors import BadInput, Failure
from turnout.storage.files import write_atomically
from turnout.storage.keys import keychain, service_key_file
from turnout.storage.paths import state_dir
from turnout.storage.private import is_encrypted
from turnout.storage.sealing import Key, Kind, SealError
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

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
    from turnout.ui.cli.text_editor import edit_config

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
    """Encrypt the file, its copies of added files and what Turnout has learned.

    The key goes to the system keyring, unless a passphrase or a key file is given. A key file
    that does not exist is made.
    """
    from turnout.config import encryption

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
    from turnout.config import encryption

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
    from turnout.storage import system_keyring

    key = Key.new(Kind.KEYRING, fresh)
    try:
        system_keyring.store(key, keychain.keyring_seconds)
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
