"""One command line's shared options, and the configuration, daemon and input files it names."""

import os
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from msgspec.structs import asdict, replace

from turnout.control.client import ControlClient, NotRunning, start_command
from turnout.control.messages import MAX_EDITED_BYTES, Applied, Outline, Status
from turnout.core.errors import BadInput, Failure
from turnout.core.terminal import is_terminal
from turnout.storage.paths import config_path, control_socket, is_closed
from turnout.storage.private import is_encrypted, use_config
from turnout.ui.cli import output
from turnout.ui.cli.framework import CONFIG_OPTION, JSON_OPTION

if TYPE_CHECKING:
    from turnout.config.model import Config

SHORTCUT_SECONDS = 0.25  # about what parsing the file costs


def is_same_file(running: str, path: Path) -> bool:
    return os.path.realpath(running) == os.path.realpath(path)


class Invocation:
    def __init__(self, ctx: typer.Context) -> None:
        self._config_option: str | None = ctx.meta.get(CONFIG_OPTION)
        self.json: bool = ctx.meta.get(JSON_OPTION, False)
        if self._config_option == "":
            raise BadInput("--config needs a file's name")
        use_config(Path(self._config_option) if self._config_option else None)

    @cached_property
    def config_path(self) -> Path:
        return config_path(None if self._config_option is None else Path(self._config_option))

    @cached_property
    def client(self) -> ControlClient:
        return ControlClient(control_socket())

    @property
    def is_closed(self) -> bool:
        """Whether the file is another user's, as the service's is root's."""
        return is_closed(self.config_path)

    def require_file(self, reason: str) -> None:
        """For what no daemon does on a user's behalf. `reason` says why."""
        if self.is_closed:
            raise Failure(f"{reason}, and you may not read {self.config_path}: run it with sudo")

    def needs_daemon(self) -> bool:
        """Whether the daemon must stand in for a file that is closed. Fails if none can."""
        if not self.is_closed:
            return False
        if self.own_daemon() is None:
            start = start_command(control_socket().parent)
            remedy = "run this" if start == "turnout run" else f"run `{start}`, or run this"
            raise Failure(
                f"you may not read {self.config_path}, and no daemon runs that could do it for "
                f"you: {remedy} with sudo"
            )
        return True

    def load(self, must_exist: bool = False) -> "Config":
        """A missing file stands for the starter, unless --config names it: that is a typo."""
        from turnout.config.errors import ConfigError
        from turnout.config.store import ConfigStore

        if self.needs_daemon():
            self.require_file("this command needs the whole configuration, with its secrets")
        config = ConfigStore(self.config_path).load()
        if (must_exist or self._config_option) and not self.config_path.exists():
            raise ConfigError.at(self.config_path, None, "no such file; `turnout run` writes one")
        return config

    def outline(self) -> Outline:
        """From the file, or from the daemon for a user who may steer it but not read that."""
        if self._is_hidden() and self.own_daemon_if_reachable():
            return self.client.outline()
        from turnout.control.outline import outline_of

        return outline_of(self.load())

    def outline_to_show(self) -> Outline:
        """Spares parsing the file when a daemon runs that very text, and answers at once."""
        from turnout.config.revision import revision_of

        if not self._is_hidden():
            with suppress(Failure, BadInput, OSError, UnicodeError):
                running = ControlClient(control_socket(), SHORTCUT_SECONDS).outline()
                if is_same_file(running.config, self.config_path) and self.config_path.is_file():
                    text = read_bytes(str(self.config_path), MAX_EDITED_BYTES).decode()
                    if running.revision == revision_of(text):
                        return replace(running, config=str(self.config_path))
        return self.outline()

    def own_daemon(self) -> Status | None:
        """The daemon's status, if one runs this configuration file."""
        try:
            status = self.client.status()
        except NotRunning:
            return None
        return status if self._runs_this_file(status.config) else None

    def own_daemon_if_reachable(self) -> Status | None:
        """For reports that the file alone can answer."""
        try:
            return self.own_daemon()
        except Failure as error:
            output.warn(f"{error}; answering from the file alone")
            return None

    def warn_if_other_file(self, running: str) -> None:
        """For commands that act on the daemon whichever file it runs."""
        if self._config_option is not None:
            self._runs_this_file(running)

    def report(
        self, applied: Applied, headline: str, live: bool, more: dict[str, object] | None = None
    ) -> None:
        """`more` adds to the JSON."""
        if self.json:
            output.say_json((more or {}) | asdict(applied) | {"live": live})
        else:
            output.say(headline)
            for line in applied.summary:
                output.say(f"  {line}")
            if applied.ended_flows:
                output.say(
                    f"  Ended {output.count(applied.ended_flows, 'flow')}: the route changed."
                )
        output.warn(*applied.warnings)

    def _is_hidden(self) -> bool:
        return not os.access(self.config_path, os.R_OK) or is_encrypted(self.config_path)

    def _runs_this_file(self, running: str) -> bool:
        if is_same_file(running, self.config_path):
            return True
        output.warn(f"the running daemon uses {running}, not {self.config_path}")
        return False


def label_of(file: str) -> Path:
    """What messages call it."""
    return Path("stdin" if file == "-" else file)


def read_bytes(file: str, limit: int) -> bytes:
    """Up to one byte past `limit`, so that the caller can tell that there is too much."""
    if file == "-":
        return sys.stdin.buffer.read(limit + 1)
    with open(file, "rb") as opened:
        return opened.read(limit + 1)


def read_input(file: str, limit: int) -> bytes:
    """Its error repeats `file`, which must therefore be no secret."""
    try:
        return read_bytes(file, limit)
    except OSError as error:
        raise BadInput(f"{label_of(file)}: cannot be read: {error.strerror}") from None


def at_terminal() -> bool:
    """Whether a question can be asked and answered."""
    return is_terminal(sys.stdin) and is_terminal(sys.stderr)
