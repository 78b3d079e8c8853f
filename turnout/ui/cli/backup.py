"""`backup` and `restore`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from turnout.config.errors import ConfigError
from turnout.core.errors import BadInput, Failure
from turnout.storage.files import write_atomically
from turnout.storage.keys import keychain
from turnout.storage.paths import state_dir
from turnout.storage.private import config_header, is_private
from turnout.storage.sealing import HEADER_BYTES, Key, Kind, SealError, header_of, is_sealed
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()

File = Annotated[str, typer.Argument(metavar="FILE", help="The backup.")]


@app.command(cls=Command, epilog=examples("turnout backup ~/Sync/turnout.backup"))
def backup(ctx: typer.Context, file: File) -> None:
    """Write the configuration, its small files and learned state to one encrypted file.

    The passphrase comes from --passphrase-file, $TURNOUT_PASSPHRASE or the terminal.
    """
    from turnout.config import archive

    invocation, target = Invocation(ctx), Path(file).absolute()
    config = invocation.config_path
    invocation.require_file("a backup holds every secret")
    invocation.load(must_exist=True)
    collected, warnings = archive.collect(config, state_dir())
    _require_replaceable(target, [config, *(config.parent / name for name in collected.files)])
    key = Key.new(Kind.PASSPHRASE, keychain.new_passphrase(target))
    write_atomically(target, archive.pack(collected, key))
    files, state = list(collected.files), list(collected.state)
    if invocation.json:
        report = {"backup": str(target), "config": str(config), "files": files, "state": state}
        output.say_json(report | {"warnings": warnings})
    else:
        others = output.count(len(files) + len(state), "other file")
        output.say(f"Wrote {config} and {others} to {target}.")
    output.warn(*warnings)


@app.command(cls=Command, epilog=examples("turnout restore ~/Sync/turnout.backup"))
def restore(
    ctx: typer.Context,
    file: File,
    discard: Annotated[
        bool, typer.Option("--discard", help="Keep no copy of the files that are replaced.")
    ] = False,
    plain: Annotated[
        bool, typer.Option("--plain", help="Restore as plain text, for when a key is lost.")
    ] = False,
) -> None:
    """Put a backup in place, and apply it to a running daemon.

    Each file that it replaces is kept as NAME.old. An encrypted configuration stays encrypted,
    with its own key.
    """
    from turnout.config import archive
    from turnout.config.compiled import build_classifier
    from turnout.control.instance import running_pid, sole_instance

    invocation, source, state = Invocation(ctx), Path(file).absolute(), state_dir()
    invocation.require_file("a backup can change every setting")
    config, unpacked, warnings = invocation.config_path, archive.unpack(source), []
    live = invocation.own_daemon() is not None
    busy = live or running_pid(state) is not None
    plan = archive.plan(unpacked, source, config, state, with_state=not busy)
    if busy and unpacked.state:
        warnings.append("the daemon keeps what it has learned; stop it to restore that as well")
    key = None if plain else _key_of(config)
    if unpacked.was_encrypted and key is None and not plain:
        if busy or config.exists():
            warnings.append(f"{config} was plain and stays so; see `turnout config encrypt`")
        else:
            with source.open("rb") as opened:
                key = keychain.unlock(header_of(opened.read(HEADER_BYTES)), source)
            warnings.append(f"{config} is encrypted with the backup's passphrase")
    with ExitStack() as stack:
        if not busy:
            stack.enter_context(sole_instance(state))
        kept = stack.enter_context(archive.restored(plan, key, keep=not discard))
        try:
            if live:
                warnings += invocation.client.reload().warnings
            else:
                build_classifier(plan.config)
        except (BadInput, Failure) as error:
            if live:
                raise Failure(f"nothing was restored, as the daemon says: {error}") from None
            warnings += str(error).splitlines()  # such as a data set that was too large to include
    if invocation.json:
        report = {"config": str(config), "live": live, "kept": list(map(str, kept))}
        output.say_json(report | {"warnings": warnings})
    else:
        when = "now" if live else "at the next `turnout run`"
        output.say(f"Restored {config} from {source}; in effect {when}.")
        for path in kept:
            output.say(f"  Kept the earlier file as {path}.")
    output.warn(*warnings)


def _key_of(config: Path) -> Key | None:
    try:
        header = config_header(config)
        return keychain.unlock(header, config) if header else None
    except SealError as error:
        raise ConfigError.at(config, None, f"{error}; --plain restores without its key") from None


def _require_replaceable(target: Path, contents: list[Path]) -> None:
    """A slip of the name must not cost a file."""
    if not os.path.lexists(target):
        return
    if target.is_file() and not is_private(target):
        with target.open("rb") as file:
            start = file.read(HEADER_BYTES)
        if (is_sealed(start) or not start) and target.resolve() not in map(Path.resolve, contents):
            return
    raise BadInput(f"{target} exists and is not a backup: pick another name")
