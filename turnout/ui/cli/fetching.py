"""Runs downloads for a command: by the daemon when it runs the file, else in this process."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from turnout.control.messages import Transfer
from turnout.core.terminal import is_terminal
from turnout.core.text import printable
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.model import Config
    from turnout.storage.downloads import Feed

POLL_SECONDS = 0.1

Show = Callable[[Transfer], None]


def fetch(
    invocation: Invocation, names: Sequence[str], only_missing: bool = False
) -> list[Transfer]:
    """Everything in use if no name is given."""
    if invocation.own_daemon():
        with _progress() as show:
            return _by_daemon(invocation, names, only_missing, show)
    from turnout.config.feeds import feeds_named

    config = invocation.load()
    feeds = feeds_named(config, names)
    return _fetch_here(config, [f for f in feeds if not only_missing or not f.cache.copy()])


def try_out(config: "Config", feed: "Feed") -> str | None:
    """Downloads a feed that is not configured yet, and returns what is wrong with it."""
    return _fetch_here(config, [feed])[0].error


def fetch_needed(config: "Config") -> list[Transfer]:
    """What the rules in force name, and has never been fetched."""
    from turnout.config.feeds import feeds_named, subscription_feeds
    from turnout.config.lists import file_name, used_sets

    names = {file_name(reference): None for reference in used_sets(config)}
    feeds = feeds_named(config, names) if names else []
    if not config.nodes and any(not feed.cache.copy() for feed in feeds):
        feeds = [*subscription_feeds(config), *feeds]  # the lists may need their nodes
    return _fetch_here(config, [feed for feed in feeds if not feed.cache.copy()])


def fetch_url(invocation: Invocation, url: str, limit: int) -> bytes:
    """One download, by the route that the rules give, or directly while there is no node."""
    import asyncio

    from turnout.config.model import Config
    from turnout.core.terms import DIRECT
    from turnout.router.download_dialer import without_daemon
    from turnout.router.snapshot import load_snapshot
    from turnout.upstream.download import download

    # One who may not read the file connects like any program, and the gateway routes that.
    config = Config(invocation.config_path) if invocation.needs_daemon() else invocation.load()

    async def get() -> bytes:
        async with without_daemon(load_snapshot(config, unattended=True)) as dialer:
            connect = partial(dialer.connect, None if config.nodes else DIRECT)
            return (await download(url, connect, limit=limit)).body or b""

    return asyncio.run(get())


def _fetch_here(config: "Config", feeds: Sequence["Feed"]) -> list[Transfer]:
    if not feeds:
        return []
    import asyncio

    with _progress() as show:
        return [asyncio.run(_fetch_one(config, feed, show)) for feed in feeds]


async def _fetch_one(config: "Config", feed: "Feed", show: Show) -> Transfer:
    """The rules are compiled anew for each, since the one before may decide its route."""
    from turnout.config.members import with_members
    from turnout.router.download_dialer import without_daemon
    from turnout.router.snapshot import load_snapshot
    from turnout.upstream.updating import update

    transfer, before = Transfer(name=feed.name), feed.cache.record()

    def advance(received: int, total: int | None) -> None:
        transfer.advance(received, total)
        show(transfer)

    show(transfer)
    snapshot = load_snapshot(with_members(config), unattended=True)
    async with without_daemon(snapshot) as download_dialer:
        record = await update(
            feed, partial(download_dialer.connect, feed.cache.remote.via), advance
        )
    transfer.done, transfer.error = True, record.error
    transfer.changed = record.digest != before.digest
    return transfer


def _by_daemon(
    invocation: Invocation, names: Sequence[str], only_missing: bool, show: Show
) -> list[Transfer]:
    ours = {each.name: each for each in invocation.client.update(names, only_missing)}
    while waiting := [name for name, transfer in ours.items() if not transfer.done]:
        time.sleep(POLL_SECONDS)
        now = {transfer.name: transfer for transfer in invocation.client.transfers()}
        for name in waiting:
            ours[name] = now.get(name) or Transfer(name=name, done=True, error="it was removed")
            show(ours[name])
    return list(ours.values())


@contextmanager
def _progress() -> Iterator[Show]:
    if not is_terminal(sys.stderr):
        yield lambda _transfer: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
    rows: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:

        def show(transfer: Transfer) -> None:
            if transfer.name not in rows:
                rows[transfer.name] = bars.add_task(printable(transfer.name), total=None)
            bars.update(rows[transfer.name], completed=transfer.received, total=transfer.total)

        yield show
