"""Where the pages read and write: the daemon when it runs this file, else the file itself.

Every call blocks.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from turnout.apps.choices import apps_of, edits_for
from turnout.apps.model import App
from turnout.config.edits import (
    AddGroup,
    AddNode,
    AddRule,
    AddSubscription,
    Edit,
    EditRequest,
    SaveProfile,
)
from turnout.config.errors import ConfigError, StaleRevision
from turnout.config.model import Config
from turnout.config.source import read_content
from turnout.config.store import ConfigStore
from turnout.control import routes
from turnout.control.client import AccessDenied, Conflict, ControlClient, NotRunning
from turnout.control.messages import (
    Applied,
    AppRoutes,
    Apps,
    ExplainOutcome,
    ExplainQuery,
    NodeTest,
    NodeTestRequest,
    Notice,
    Outline,
    Pulse,
    RuleDraft,
    Status,
)
from turnout.control.node_changes import made_whole
from turnout.control.outline import outline_of
from turnout.control.routes import Gives, Route, Takes
from turnout.control.rules import check_rule, rules_of
from turnout.control.undo import preview_undo
from turnout.core.errors import BadInput, Failure
from turnout.storage.keys import keychain
from turnout.storage.private import config_header
from turnout.storage.sealing import Header, Kind, SealError
from turnout.ui.cli.editing import edit_file, undo_in_file
from turnout.ui.cli.installed_apps import cached_catalog
from turnout.ui.cli.invocation import is_same_file

FRESH_SECONDS = 10.0  # temporary rules end, and files that it names change, with no sign in it

RETRY_SECONDS = 1.0
PROBLEMS = (BadInput, Failure, OSError)

_ADDITIONS = (AddNode, AddGroup, AddSubscription, SaveProfile)  # refused if the name is taken


class Offline:
    """Answers those routes of the control API that need only the configuration file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.signature: object = None  # of the file, at the last look
        self._loading = threading.Lock()
        self._loaded: tuple[object, float, Config | ConfigError] | None = None
        self._listed: dict[str, App] = {}  # a program may end between its tick and the save
        self._handlers: dict[object, Callable[[Any], object]] = {
            routes.EDIT: lambda request: edit_file(path, request),
            routes.NEXT_UNDO: lambda _: preview_undo(path),
            routes.UNDO: lambda request: undo_in_file(path, request),
            routes.OUTLINE: lambda _: outline_of(self._config()),
            routes.RULES: lambda _: rules_of(self._config()),
            routes.CHECK_RULE: lambda draft: check_rule(self._config(), draft),
            routes.EXPLAIN: self._explain,
            routes.TEST_NODES: self._test_nodes,
            routes.APPS: lambda _: self._apps(refresh=False),
            routes.REFRESH_APPS: lambda _: self._apps(refresh=True),
            routes.ROUTE_APPS: self._route_apps,
        }

    def call(self, route: Route[Takes, Gives], message: Takes) -> Gives:
        if route not in self._handlers:
            raise Failure("That needs the daemon, which `turnout run` starts.")
        return cast(Gives, self._handlers[route](message))

    def look(self) -> None:
        try:
            found = os.stat(self._path)
            self.signature = found.st_ino, found.st_size, found.st_ctime_ns
        except OSError:
            self.signature = None

    def is_locked(self) -> bool:
        if (header := self._header()) is None:
            return False
        with contextlib.suppress(ConfigError):
            self._config()  # which tries the keys that were given
        return keychain.held(header) is None

    def takes_passphrase(self) -> bool:
        return (header := self._header()) is not None and header.kind is Kind.PASSPHRASE

    def unlock(self, passphrase: str | None) -> None:
        """With no passphrase, asks the system's keyring."""
        with self._loading:
            keychain.passphrase = passphrase
            keychain.may_ask = not self.takes_passphrase()
            try:
                read_content(self._path)
            finally:
                keychain.passphrase, keychain.may_ask, self._loaded = None, False, None

    def _header(self) -> Header | None:
        with contextlib.suppress(SealError, OSError):  # reading the file reports these
            return config_header(self._path)
        return None

    def _config(self) -> Config:
        with self._loading:
            self.look()
            signature, now, kept = self.signature, time.monotonic(), self._loaded
            if kept is None or kept[0] != signature or now > kept[1] + FRESH_SECONDS:
                try:
                    kept = signature, now, ConfigStore(self._path).load()
                except ConfigError as error:
                    kept = signature, now, error
                self._loaded = kept
        if isinstance(kept[2], ConfigError):
            raise kept[2].with_traceback(None)
        return kept[2]

    def _explain(self, queries: list[ExplainQuery]) -> list[ExplainOutcome]:
        from turnout.router.standalone import OfflineExplainer

        with OfflineExplainer(self._config()) as explainer:
            return [ExplainOutcome(found) for found in explainer.explain(queries)]

    def _test_nodes(self, request: NodeTestRequest) -> list[NodeTest]:
        from turnout.router.probes import probe_without_daemon

        return asyncio.run(probe_without_daemon(self._config(), request))

    def _apps(self, refresh: bool) -> Apps:
        config, catalog = self._config(), cached_catalog()
        listing = catalog.listing(refresh=refresh)
        self._listed |= {app.id: app for app in listing}
        return apps_of(config, listing, warnings=catalog.warnings)

    def _route_apps(self, request: AppRoutes) -> Applied:
        return edit_file(self._path, edits_for(self._config(), [*self._listed.values()], request))


class Away(NamedTuple):
    """Why there is no daemon to talk to."""

    state: str
    advice: str
    is_locked: bool = False  # the file is encrypted, and its key is not at hand


News = Pulse | Notice | list[Notice] | Away


class Stale(Failure):
    """A write was made for a configuration that has changed since."""


def _contents(outline: Outline) -> object:
    """What it holds, wherever that stands in the file."""
    rules = [each.rule for each in (*outline.rules, *outline.off)]
    return replace(outline, revision="", rules=[], off=[]), rules


class Backend:
    def __init__(self, path: Path, client: ControlClient) -> None:
        self._path, self._client = path, client
        self.file = Offline(path)
        self.is_live = False
        self._looked = threading.Event()
        self._revision: str | None = None  # the daemon's

    @property
    def version(self) -> object:
        """Differs whenever a read might give another configuration. It does not block."""
        return self._revision if self.is_live else self.file.signature

    def follow(self, stopping: threading.Event) -> Iterator[News]:
        """Something about once a second, through the daemon's stops and starts."""
        while not stopping.is_set():
            try:
                status = self._client.status()
                if is_same_file(status.config, self._path):
                    yield from self._listen(status, stopping)
                    continue
                state = "other file"
                advice = f"The daemon runs {status.config}. Changes here do not affect it."
            except NotRunning:
                state, advice = "stopped", "Turnout is not running. Changes wait for `turnout run`."
            except Failure as error:
                state = "no access" if isinstance(error, AccessDenied) else "no answer"
                advice = f"Nothing can be changed: {error}"
            self.is_live = False
            self._looked.set()
            self.file.look()
            if is_locked := self.file.is_locked():
                advice += " The file is encrypted: U unlocks it."
            yield Away(state, advice, is_locked)
            stopping.wait(RETRY_SECONDS)

    def read(self, route: Route[Takes, Gives], message: Takes) -> Gives:
        self._looked.wait()
        if self.is_live:
            try:
                return self._client.call(route, message)
            except NotRunning:
                self.is_live = False
        return self.file.call(route, message)

    def write(self, route: Route[Any, Applied], message: Any) -> Applied:
        """Looks for the daemon afresh: a file edited behind its back would not take effect."""
        try:
            daemon = self._client.status()
        except NotRunning:
            daemon = None
        self.is_live = daemon is not None and is_same_file(daemon.config, self._path)
        try:
            if not (daemon and self.is_live):
                return self.file.call(route, message)
            try:
                applied = self._client.call(route, message)
            except Conflict:
                if daemon.revision != getattr(message, "revision", None):
                    raise
                if (revision := self._take_in_hand_edit(message)) is None:
                    raise
                applied = self._client.call(route, replace(message, revision=revision))
        except (Conflict, StaleRevision):
            raise Stale(
                "Not saved: the configuration was changed elsewhere. "
                "It has been reloaded; check it and try again."
            ) from None
        self._revision = applied.revision
        return applied

    def describe(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return f"{error.filename or self._path}: {error.strerror or error}"
        return self.shorten(str(error))

    def shorten(self, message: str) -> str:
        """The file's folder would use up a narrow line."""
        path = str(self._path)
        return message.replace(f"{path}: ", "").replace(path, self._path.name)

    def _take_in_hand_edit(self, message: object) -> str | None:
        """Has the daemon read a file that was edited behind its back, which stops every write.

        Gives the new revision if `message` still means what it did, and overwrites nothing.
        """
        before = self._client.call(routes.OUTLINE)
        self._client.reload()
        after = self._client.call(routes.OUTLINE)

        def only_adds(edit: Edit) -> bool:
            if isinstance(edit, AddRule):
                if edit.before or (before.profile, before.mode) != (after.profile, after.mode):
                    return False
                check = self._client.call(routes.CHECK_RULE, RuleDraft(edit.rule, edit.via))
                return not (edit.replaces or check.replaces)
            return isinstance(edit, _ADDITIONS) and not getattr(edit, "replace", False)

        if _contents(before) == _contents(after):
            return after.revision
        if isinstance(message, EditRequest) and all(map(only_adds, message.edits)):
            return after.revision
        return None

    def _listen(self, status: Status, stopping: threading.Event) -> Iterator[News]:
        with self._client.events(changes=True) as events:
            pulse: Pulse | None = None
            self.is_live, self._revision = True, status.revision
            self._looked.set()
            yield self._client.call(routes.NOTICES)
            try:
                for event in events:
                    if stopping.is_set():
                        return
                    if isinstance(event, Pulse):
                        event = pulse = made_whole(event, pulse)
                        self.is_live, self._revision = True, event.status.revision
                    if isinstance(event, Pulse | Notice):
                        yield event
            except Failure:
                stopping.wait(RETRY_SECONDS / 4)  # the next look tells a stop from a hang
