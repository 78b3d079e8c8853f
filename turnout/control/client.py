"""A synchronous client of the control API, light enough for commands that must start fast."""

import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, cast
from urllib.parse import urlencode

import msgspec

from turnout.config.edits import AddRule, Edit, EditRequest, RemoveRule, SetGateway, SetKillSwitch
from turnout.control import loopback, routes, transport
from turnout.control.exchange import Reply, send_request
from turnout.control.messages import (
    Applied,
    Event,
    EventQuery,
    ExecRequest,
    ExplainOutcome,
    ExplainQuery,
    FlowInfo,
    ListInfo,
    ListQuery,
    LogEntry,
    LogQuery,
    NodeTest,
    NodeTestRequest,
    Outline,
    PauseRequest,
    Pinned,
    Problem,
    Rules,
    Status,
    Transfer,
    TrialRequest,
    UpdateRequest,
)
from turnout.control.routes import Document, EventStream, Gives, Route, Takes
from turnout.core.errors import BadInput, Failure, NeedsRoot
from turnout.core.usage import Usage
from turnout.storage.paths import SYSTEM_STATE, control_socket

REPORT_TIMEOUT = 5.0
WORK_TIMEOUT = 120.0  # compiling rules, starting an engine, resolving names
SLOWEST_MACHINE = 30  # a daemon that is at work gets this many time-outs


class NotRunning(Failure):
    """Nothing listens on the control socket."""


class AccessDenied(Failure):
    """The daemon, or its state folder, belongs to someone else."""


class NotAnswering(Failure):
    """A daemon holds the socket but gave no reply."""


class Conflict(Failure):
    """The configuration changed after the revision that the edit was made for."""


class ControlClient:
    """Each call has a connection of its own, so threads may share a client."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, report_timeout: float = REPORT_TIMEOUT
    ) -> None:
        """`path` is the control socket; by default, the one that the command line uses."""
        self._path = control_socket() if path is None else Path(path)
        self._report_timeout = report_timeout

    def call(self, route: Route[Takes, Gives], message: Takes | None = None) -> Gives:
        """Any route of `turnout.control.routes`. With no message, each field has its default."""
        if route.gives is EventStream:
            raise TypeError(f"{route.path} never ends: read it with events()")
        with self._request(route.method, route.path, message) as (_, response):
            body = response.read()
        if route.gives is Document:
            return cast(Gives, Document(response.headers.get("content-type", ""), body))
        return cast(Gives, _decode(body, route.gives))

    def events(self, log: bool = False, changes: bool = False) -> "Events":
        """A pulse at once and each second, notices, and with `log` the log's new entries."""
        with ExitStack() as resources:
            request = self._request("GET", routes.EVENTS.path, EventQuery(log, changes))
            connection, response = resources.enter_context(request)
            return Events(self._path, connection, response, resources.pop_all())

    def status(self) -> Status:
        return self.call(routes.STATUS)

    def outline(self) -> Outline:
        return self.call(routes.OUTLINE)

    def rules(self) -> Rules:
        return self.call(routes.RULES)

    def flows(self) -> list[FlowInfo]:
        return self.call(routes.FLOWS)

    def log(self, after: int = 0, limit: int = 100) -> list[LogEntry]:
        """The newest `limit` entries whose id is above `after`, oldest first."""
        return self.call(routes.LOG, LogQuery(after, limit))

    def explain(self, queries: Sequence[ExplainQuery]) -> list[ExplainOutcome]:
        return self.call(routes.EXPLAIN, list(queries))

    def reload(self) -> Applied:
        return self.call(routes.RELOAD)

    def edit(self, request: EditRequest) -> Applied:
        return self.call(routes.EDIT, request)

    def apply(self, *edits: Edit, revision: str | None = None) -> Applied:
        """Makes all the edits or none. Raises Conflict unless the file still has `revision`."""
        return self.edit(EditRequest(list(edits), revision))

    def add_rule(self, rule: str, seconds: float | None = None) -> Applied:
        return self.apply(AddRule(rule, seconds=seconds))

    def remove_rule(self, rule: str) -> Applied:
        return self.apply(RemoveRule(rule))

    def pause(self, seconds: float) -> Applied:
        return self.call(routes.PAUSE, PauseRequest(seconds))

    def resume(self) -> Applied:
        return self.call(routes.RESUME)

    def try_switch(self, switch: SetGateway | SetKillSwitch, seconds: float) -> Applied:
        """Applies the switch, and undoes it after `seconds` unless it is confirmed."""
        return self.call(routes.TRIAL, TrialRequest(switch, seconds))

    def confirm(self) -> Applied:
        return self.call(routes.CONFIRM)

    def pin_command(self, via: str) -> Pinned:
        """Puts this process, and all that it starts, on that route."""
        return self.call(routes.EXEC, ExecRequest(via))

    def open_portal(self, seconds: float) -> Pinned:
        """Lets this process, and all that it starts, out directly for a while."""
        return self.call(routes.PORTAL, PauseRequest(seconds))

    def test_nodes(self, request: NodeTestRequest) -> list[NodeTest]:
        return self.call(routes.TEST_NODES, request)

    def lists(self, name: str | None = None) -> list[ListInfo]:
        return self.call(routes.LISTS, ListQuery(name))

    def update(self, names: Sequence[str], only_missing: bool) -> list[Transfer]:
        """Starts those downloads, which `transfers` then follows."""
        return self.call(routes.UPDATE, UpdateRequest(list(names), only_missing))

    def transfers(self) -> list[Transfer]:
        return self.call(routes.TRANSFERS)

    def usage(self) -> Usage:
        return self.call(routes.USAGE)

    def wipe_usage(self) -> None:
        self.call(routes.WIPE_USAGE)

    def stop(self) -> None:
        """Only a daemon on loopback TCP takes this; the others are stopped by a signal."""
        with self._request("POST", f"{routes.PREFIX}stop", None, self._report_timeout) as reply:
            reply[1].read()

    @contextmanager
    def _request(
        self, method: str, target: str, message: object, timeout: float | None = None
    ) -> Iterator[tuple[socket.socket, Reply]]:
        """Yields a successful reply, whose body is yet to be read."""
        body = b""
        if method == "POST":
            body = msgspec.json.encode({} if message is None else message)
            if len(body) > (limit := routes.body_limit(target)):
                raise BadInput(f"the request is larger than {limit} bytes")
        elif query := _query_of(message):
            target += f"?{query}"
        timeout = timeout or (WORK_TIMEOUT if body else self._report_timeout)
        with _reaching(self._path), ExitStack() as resources:
            connection, headers = self._connect(timeout)
            resources.enter_context(connection)
            send_request(connection, method, target, headers, body)
            if sys.platform == "linux" and connection.family != socket.AF_INET:
                _await_reply(connection, timeout)
            response = Reply(resources.enter_context(connection.makefile("rb")))
            if response.status != 200:
                problem = _decode(response.read(), Problem)
                kind = NeedsRoot if problem.needs_root else _ERRORS.get(response.status, Failure)
                raise kind(problem.error)
            yield connection, response

    def _connect(self, timeout: float) -> tuple[socket.socket, dict[str, str]]:
        """A connection, and the headers that admit its requests."""
        state = self._path.parent
        if loopback.is_needed() or (loopback.is_offered(state) and not self._path.exists()):
            connection, token = loopback.connect(state, timeout)
            return connection, {"Authorization": f"Bearer {token}"}
        return transport.connect(self._path, timeout), {}


class Events:
    """An iterator that ends at `close()`. If the daemon goes away, it raises NotAnswering."""

    def __init__(
        self,
        path: Path,
        connection: socket.socket,
        response: Reply,
        resources: ExitStack,
    ) -> None:
        self._path, self._connection, self._response = path, connection, response
        self._resources = resources
        self._reading = threading.Lock()
        self._is_closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            with self._reading, _reaching(self._path):
                if self._is_closed:
                    raise EOFError
                return cast(Event, _decode(self._next_data(), Event))
        except (Failure, EOFError):
            if self._is_closed:
                raise StopIteration from None
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """From any thread. A reader that is waiting stops at once."""
        self._is_closed = True
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        with self._reading:
            self._resources.close()

    def _next_data(self) -> bytes:
        parts = []
        while line := self._response.readline():
            if line.startswith(b"data:"):
                parts.append(line.removeprefix(b"data:"))
            elif parts and not line.strip():
                return b"".join(parts)
        raise ConnectionError("it ended the stream of events")


def start_command(state: Path) -> str:
    is_service = state == SYSTEM_STATE and sys.platform == "linux"
    return "sudo systemctl start turnout" if is_service else "turnout run"


def _await_reply(connection: socket.socket, timeout: float) -> None:
    """Waits past the time-out while the daemon uses the processor: it is slow then, not stuck."""
    pid = transport.peer_pid(connection)
    for _ in range(SLOWEST_MACHINE):
        before = _processor_seconds(pid)
        with suppress(TimeoutError):
            connection.recv(1, socket.MSG_PEEK)
            return
        if _processor_seconds(pid) - before < timeout / 50:
            break
    raise TimeoutError


def _processor_seconds(pid: int) -> float:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0.0
    return (int(fields[11]) + int(fields[12])) / 100  # in user mode and in the kernel


@contextmanager
def _reaching(path: Path) -> Iterator[None]:
    state, allowed = path.parent, "root, its owner and control.users"
    silence = f"nothing listens on {path}"
    if loopback.is_needed():  # there is no such socket
        path, allowed, silence = state, "its owner", f"none has the state folder {state}"
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        start = start_command(state)
        raise NotRunning(
            f"the daemon is not running ({silence}); start it with `{start}`"
        ) from None
    except PermissionError:
        raise AccessDenied(f"{path}: permission denied; it is for {allowed}") from None
    except (TimeoutError, BlockingIOError):  # the latter: its queue of connections is full
        raise NotAnswering(
            f"the daemon at {path} does not answer; it may be suspended or stuck"
        ) from None
    except OSError as error:
        raise NotAnswering(f"lost the daemon at {path}: {error}") from None


_ERRORS: dict[int, type[Exception]] = {
    400: BadInput,
    403: AccessDenied,
    409: Conflict,
    413: BadInput,
}


def _query_of(message: object) -> str:
    fields = {} if message is None else msgspec.to_builtins(message)
    return urlencode(
        {
            name: str(value).lower() if isinstance(value, bool) else value
            for name, value in fields.items()
            if value is not None
        }
    )


def _decode(body: bytes, reply: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=reply)
    except msgspec.DecodeError as error:
        raise Failure(
            f"cannot read the daemon's reply ({error}); restart it if Turnout was upgraded"
        ) from None
