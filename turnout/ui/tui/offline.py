"""The routes of the control API that the configuration file can answer by itself."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from turnout.apps.choices import apps_of, edits_for
from turnout.apps.model import App
from turnout.config.errors import ConfigError
from turnout.config.model import Config
from turnout.config.source import read_content
from turnout.config.store import ConfigStore
from turnout.control import routes
from turnout.control.app_messages import AppRoutes, Apps
from turnout.control.messages import (
    Applied,
    ExplainOutcome,
    ExplainQuery,
    NodeTest,
    NodeTestRequest,
)
from turnout.control.outline import outline_of
from turnout.control.routes import Gives, Route, Takes
from turnout.control.rules import check_rule, rules_of
from turnout.core.errors import Failure
from turnout.storage.keys import keychain
from turnout.storage.private import config_header
from turnout.storage.sealing import Header, Kind, SealError
from turnout.ui.cli.app_catalog import cached_catalog
from turnout.ui.cli.editing import edit_file

FRESH_SECONDS = 10.0  # temporary rules end, and files that it names change, with no sign in it


class Offline:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.signature: object = None  # of the file, at the last look
        self._loading = threading.Lock()
        self._loaded: tuple[object, float, Config | ConfigError] | None = None
        self._listed: dict[str, App] = {}  # a program may end between its tick and the save
        self._handlers: dict[object, Callable[[Any], object]] = {
            routes.EDIT: lambda request: edit_file(path, request),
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
        from turnout.router.offline import OfflineExplainer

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
