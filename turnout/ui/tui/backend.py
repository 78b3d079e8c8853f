"""Where the pages read and write: the daemon when it runs this file, else the file itself.

Every call blocks.
"""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from turnout.config.errors import StaleRevision
from turnout.control import routes
from turnout.control.activity_messages import Notice, Pulse
from turnout.control.client import AccessDenied, Conflict, ControlClient, NotRunning
from turnout.control.messages import Applied, Status
from turnout.control.routes import Gives, Route, Takes
from turnout.core.errors import BadInput, Failure
from turnout.ui.cli.invocation import is_same_file
from turnout.ui.tui.offline import Offline

RETRY_SECONDS = 1.0
PROBLEMS = (BadInput, Failure, OSError)


class Away(NamedTuple):
    """Why there is no daemon to talk to."""

    state: str
    advice: str
    is_locked: bool = False  # the file is encrypted, and its key is not at hand


News = Pulse | Notice | list[Notice] | Away


class Stale(Failure):
    """A write was made for a configuration that has changed since."""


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
            applied = self._client.call(route, message)
        except (Conflict, StaleRevision):
            if daemon and self.is_live and daemon.revision == getattr(message, "revision", None):
                self._client.reload()  # edited by hand; until then, every write would be stale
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

    def _listen(self, status: Status, stopping: threading.Event) -> Iterator[News]:
        with self._client.events() as events:
            self.is_live, self._revision = True, status.revision
            self._looked.set()
            yield self._client.call(routes.NOTICES)
            try:
                for event in events:
                    if stopping.is_set():
                        return
                    if isinstance(event, Pulse):
                        self.is_live, self._revision = True, event.status.revision
                    if isinstance(event, Pulse | Notice):
                        yield event
            except Failure:
                stopping.wait(RETRY_SECONDS / 4)  # the next look tells a stop from a hang
