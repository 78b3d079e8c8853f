"""`list`: the files and URLs behind `list:NAME`."""

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.control import routes
from turnout.control.messages import (
    MAX_REQUEST_BYTES,
    MAX_UPLOAD_BYTES,
    ListInfo,
    NewList,
    Transfer,
)
from turnout.core.durations import show_duration
from turnout.core.errors import BadInput, Failure
from turnout.storage.paths import SYSTEM_CONFIG, control_socket
from turnout.ui.cli import editing, fetching, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.edits import AddList

MAX_SENT_BYTES = MAX_REQUEST_BYTES * 3 // 4 - 4096  # it travels as base64

group = new_app(epilog=examples("turnout list add ads https://example.com/hosts.txt"))
app = new_app()
app.add_typer(group, name="list", help="Add, update, show and remove rule lists.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Rules call it list:NAME.")]


@group.command(
    cls=Command,
    epilog=examples(
        "turnout list add work work.txt",
        "turnout list add ads https://example.com/hosts.txt --every 12h --via tunnel",
    ),
)
def add(
    ctx: typer.Context,
    name: Name,
    source: Annotated[str, typer.Argument(metavar="PATH|URL", help="Where the list is.")],
    format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="Default: detected.")
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How often to update. Default: 1d.")
    ] = None,
    via: Annotated[
        str | None,
        typer.Option(
            metavar="ROUTE", help="direct, tunnel, a node or a group. Default: the rules."
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Give a list a new file or URL, if that one works.")
    ] = False,
) -> None:
    """Add a list from a file or a URL.

    A URL is fetched at once. If that fails the list stays, to be tried again, and the status is 1.
    """
    from turnout.config.edits import AddList

    if "://" in name:
        raise BadInput("the name comes before the URL: turnout list add NAME URL")
    invocation = Invocation(ctx)
    if "://" not in source:
        if every or via:
            raise BadInput("--every and --via are for a URL, and this is a file")
        path = Path(os.path.abspath(os.path.expanduser(source)))
        _add_file(invocation, name, path, format, replace)
        return
    (_replace_url if replace else _add_url)(
        invocation, AddList(name, source, None, format, every, via, replace)
    )
    if not invocation.json:
        for info in _infos(invocation, name):
            output.say(f"Fetched {name}: format {info.format}, entries: {info.entries or 0:,}.")


@group.command(cls=Command, epilog=examples("turnout list update", "turnout list update geosite"))
def update(
    ctx: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...", help="Lists, geosite, geoip or asn. Default: all in use."
        ),
    ] = None,
) -> None:
    """Download lists now. One that fails keeps its old copy, and makes the status 1."""
    invocation = Invocation(ctx)
    transfers = fetching.fetch(invocation, names or [])
    if invocation.json:
        output.say_json(transfers)
    elif not transfers:
        output.say("Nothing to download: files are read again by `turnout reload`.")
    for transfer in transfers:
        _report(transfer, invocation.json)
    if any(transfer.error for transfer in transfers):
        raise typer.Exit(1)


@group.command(cls=Command, epilog=examples("turnout list show", "turnout list show ads --json"))
def show(
    ctx: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A list, geosite, geoip or asn.")
    ] = None,
) -> None:
    """Show each list's format, size, age and last error, and what was skipped.

    --json prints an array, or one object when a name is given.
    """
    invocation = Invocation(ctx)
    infos = _infos(invocation, name)
    if name is not None and not infos:
        from turnout.config.loader import no_such

        raise BadInput(no_such("list", name, invocation.outline().lists))
    if invocation.json:
        output.say_json(infos if name is None else infos[0])
        return
    if not infos:
        output.say("There are no lists. Add one with `turnout list add NAME PATH|URL`.")
    for info in infos:
        output.say(info.name)
        output.table(([label, text] for label, text in _details(info) if text), "  ")


@group.command(cls=Command, epilog=examples("turnout list remove ads"))
def remove(ctx: typer.Context, name: Name) -> None:
    """Remove a list that no rule uses. A file of your own is left where it is."""
    from turnout.config.edits import RemoveList

    editing.apply(Invocation(ctx), RemoveList(name))


def _add_url(invocation: Invocation, edit: "AddList") -> None:
    applied, headline, live = editing.carry_out(invocation, edit)
    transfers = fetching.fetch(invocation, [f"list:{edit.name}"], only_missing=True)
    error = next((transfer.error for transfer in transfers if transfer.error), None)
    if invocation.json or error is None:
        invocation.report(applied, headline, live=live)
    if error is not None:
        raise Failure(
            f"list {edit.name} cannot be fetched: {error}. It is kept, to be tried again; "
            f"correct it with `turnout list add {edit.name} URL --replace`"
        )


def _replace_url(invocation: Invocation, edit: "AddList") -> None:
    from turnout.config.lists import trial_feed

    if invocation.own_daemon():
        _send(invocation, edit)
        return
    config = invocation.load()
    if (feed := trial_feed(config, edit)) and (error := fetching.try_out(config, feed)):
        raise BadInput(f"that address gave no list, so nothing was changed: {error}")
    editing.apply(invocation, edit)


def _send(invocation: Invocation, edit: "AddList") -> None:
    applied = invocation.client.call(routes.ADD_LIST, NewList(edit))
    invocation.report(applied, f"Updated {applied.config}; in effect now.", live=True)


def _add_file(
    invocation: Invocation, name: str, path: Path, format: str | None, replace: bool
) -> None:
    from turnout.config.edits import AddList, AddListFile
    from turnout.config.reader import one_of
    from turnout.lists.formats import READERS
    from turnout.lists.model import ListError
    from turnout.lists.source import Source, compile_source, identify

    try:
        format = None if format is None else one_of(*READERS)(format)
        identify(Source(str(path)))  # refuses a pipe, which could be read only once
        compile_source(Source(str(path), format))
    except ValueError as error:
        raise BadInput(f"{'' if isinstance(error, ListError) else '--format '}{error}") from None
    folder = invocation.config_path.parent
    written = path.relative_to(folder) if path.is_relative_to(folder) else path
    edit: AddList = AddListFile(name, format=format, replace=replace, path=str(written))
    if invocation.config_path == SYSTEM_CONFIG and written.is_absolute():
        # The service has its own /tmp, and starts before a home or a removable disk is mounted.
        edit = AddList(name, contents=path.read_bytes(), format=format, replace=replace)
    if not invocation.own_daemon():
        editing.apply(invocation, edit)
    elif _is_daemons_owner(invocation):
        _write_and_reload(invocation, edit)
    elif path.stat().st_size > MAX_UPLOAD_BYTES:
        raise Failure(
            f"{path} is too large to hand to the daemon (over {MAX_UPLOAD_BYTES:,} bytes):"
            " run this with sudo, or use a URL"
        )
    else:
        edit = AddList(name, contents=path.read_bytes(), format=format, replace=replace)
        # An ordinary edit also takes a list that is meant to be empty.
        (_send if path.stat().st_size > MAX_SENT_BYTES else editing.apply)(invocation, edit)


def _is_daemons_owner(invocation: Invocation) -> bool:
    same_user = True  # only the daemon's owner can read the token for loopback TCP
    if sys.platform != "win32" and control_socket().exists():
        same_user = control_socket().stat().st_uid == os.geteuid()
    return same_user and os.access(invocation.config_path, os.W_OK)


def _write_and_reload(invocation: Invocation, edit: "AddList") -> None:
    from turnout.config.edits import EditRequest

    edited = editing.edit_file(invocation.config_path, EditRequest([edit]))
    applied = invocation.client.reload()
    applied.summary = edited.summary
    invocation.report(applied, f"Updated {applied.config}; in effect now.", live=True)


def _infos(invocation: Invocation, name: str | None) -> list[ListInfo]:
    if invocation.own_daemon_if_reachable():
        return invocation.client.lists(name)
    from turnout.control.lists import describe_lists

    return describe_lists(invocation.load(), name)


def _report(transfer: Transfer, quiet: bool) -> None:
    if transfer.error:
        output.error(f"{transfer.name} was not updated: {transfer.error}")
    elif not quiet:
        output.say(f"{transfer.name}: {'updated' if transfer.changed else 'already up to date'}")


def _details(info: ListInfo) -> list[tuple[str, str | None]]:
    schedule = info.every and f"every {show_duration(info.every)}, via {info.via or 'the rules'}"
    checked = info.checked and f"{show_duration(time.time() - info.checked)} ago"
    skipped = [
        f"{f'line {each.line}: ' if each.line else ''}{each.text!r}: {each.cause}"
        for each in info.skipped_lines
    ]
    if more := info.skipped - len(skipped):
        skipped.append(f"... and {more:,} more")
    return [
        ("source", info.source),
        ("format", info.format),
        ("size", None if info.size is None else f"{info.size:,} bytes"),
        ("entries", None if info.entries is None else f"{info.entries:,}"),
        ("age", "never fetched" if info.every and info.age is None else None),
        ("age", None if info.age is None else show_duration(info.age)),
        ("checked", checked or None),
        ("updates", schedule or None),
        ("error", info.error),
        ("skipped", f"{info.skipped:,}" if info.skipped else None),
        *(("", line) for line in skipped),
    ]
