"""A synchronous client of the control API, light enough for commands that must start fast."""

import http.client
import socket
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec

from turnout.config.edits import EditRequest, SetGateway, SetKillSwitch
from turnout.control import loopback, transport
from turnout.control.limits import MAX_REQUEST_BYTES
from turnout.control.messages import (
    Applied,
    ExecRequest,
    ExplainOutcome,
    ExplainQuery,
    FlowInfo,
    ListInfo,
    ListQuery,
    LogEntry,
    NodeTest,
    NodeTestRequest,
    Outline,
    PauseRequest,
    Pinned,
    Problem,
    Status,
    Transfer,
    TrialRequest,
    UpdateRequest,
)
from turnout.core.errors import BadInput, Failure
from turnout.core.usage import Usage

REPORT_TIMEOUT = 5.0
WORK_TIMEOUT = 120.0  # compiling rules, starting an engine, resolving names

Reply = TypeVar("Reply")


class NotRunning(Failure):
    """Nothing listens on the control socket."""


class AccessDenied(Failure):
    """The daemon, or its state folder, belongs to someone else."""


class NotAnswering(Failure):
    """A daemon holds the socket but gave no reply."""


class Conflict(Failure):
    """The configuration changed after the revision that the edit was made for."""


class ControlClient:
    def __init__(self, path: Path, report_timeout: float = REPORT_TIMEOUT) -> None:
        self._path = path
        self._report_timeout = report_timeout

    def status(self) -> Status:
        return self._get("status", Status)

    def outline(self) -> Outline:
        return self._get("outline", Outline)

    def flows(self) -> list[FlowInfo]:
        return self._get("flows", list[FlowInfo])

    def log(self, after: int, limit: int) -> list[LogEntry]:
        """The newest `limit` entries whose id is above `after`, oldest first."""
        return self._get(f"log?after={after}&limit={limit}", list[LogEntry])

    def explain(self, queries: Sequence[ExplainQuery]) -> list[ExplainOutcome]:
        return self._post("explain", queries, list[ExplainOutcome])

    def reload(self) -> Applied:
        return self._post("reload", {}, Applied)

    def edit(self, request: EditRequest) -> Applied:
        return self._post("edit", request, Applied)

    def pause(self, seconds: float) -> Applied:
        return self._post("pause", PauseRequest(seconds), Applied)

    def resume(self) -> Applied:
        return self._post("resume", {}, Applied)

    def try_switch(self, switch: SetGateway | SetKillSwitch, seconds: float) -> Applied:
        """Applies the switch, and undoes it after `seconds` unless it is confirmed."""
        return self._post("trial", TrialRequest(switch, seconds), Applied)

    def confirm(self) -> Applied:
        return self._post("confirm", {}, Applied)

    def pin_command(self, via: str) -> Pinned:
        """Puts this process, and all that it starts, on that route."""
        return self._post("exec", ExecRequest(via), Pinned)

    def open_portal(self, seconds: float) -> Pinned:
        """Lets this process, and all that it starts, out directly for a while."""
        return self._post("portal", PauseRequest(seconds), Pinned)

    def test_nodes(self, request: NodeTestRequest) -> list[NodeTest]:
        return self._post("nodes/test", request, list[NodeTest])

    def lists(self, name: str | None) -> list[ListInfo]:
        return self._post("lists", ListQuery(name), list[ListInfo])

    def update(self, names: Sequence[str], only_missing: bool) -> list[Transfer]:
        """Starts those downloads, which `transfers` then follows."""
        return self._post("downloads", UpdateRequest(list(names), only_missing), list[Transfer])

    def transfers(self) -> list[Transfer]:
        return self._get("downloads", list[Transfer])

    def usage(self) -> Usage:
        return self._get("usage", Usage)

    def wipe_usage(self) -> None:
        self._post("usage/wipe", {}, Usage)

    def stop(self) -> None:
        """Only a daemon on loopback TCP takes this; the others are stopped by a signal."""
        _decode(*self._exchange("POST", "stop", b"{}", self._report_timeout), dict)

    def _connect(self, timeout: float) -> tuple[socket.socket, dict[str, str]]:
        """A connection, and the headers that admit its requests."""
        state = self._path.parent
        if loopback.is_needed() or (loopback.is_offered(state) and not self._path.exists()):
            connection, token = loopback.connect(state, timeout)
            return connection, {"Authorization": f"Bearer {token}"}
        return transport.connect(self._path, timeout), {}

    def _get(self, route: str, reply: type[Reply]) -> Reply:
        return _decode(*self._exchange("GET", route, None, self._report_timeout), reply)

    def _post(self, route: str, message: object, reply: type[Reply]) -> Reply:
        body = msgspec.json.encode(message)
        if len(body) > MAX_REQUEST_BYTES:
            raise BadInput(f"the request is larger than {MAX_REQUEST_BYTES} bytes")
        return _decode(*self._exchange("POST", route, body, WORK_TIMEOUT), reply)

    def _exchange(
        self, method: str, route: str, body: bytes | None, timeout: float
    ) -> tuple[int, bytes]:
        try:
            with closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock, headers = self._connect(timeout)
                headers |= {"Content-Type": "application/json"} if body else {}
                connection.request(method, f"/v1/{route}", body, headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            raise NotRunning(
                f"the daemon is not running (nothing listens on {self._path}); "
                "start it with `turnout run`"
            ) from None
        except PermissionError:
            raise AccessDenied(
                f"{self._path}: permission denied; it is for root, its owner and control.users"
            ) from None
        except (TimeoutError, BlockingIOError):  # the latter: its queue of connections is full
            raise NotAnswering(
                f"the daemon at {self._path} does not answer; it may be suspended or stuck"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise NotAnswering(f"lost the daemon at {self._path}: {error}") from None


_ERRORS: dict[int, type[Exception]] = {
    400: BadInput,
    403: AccessDenied,
    409: Conflict,
    413: BadInput,
}


def _decode(status: int, body: bytes, reply: type[Reply]) -> Reply:
    try:
        if status == http.client.OK:
            return msgspec.json.decode(body, type=reply)
        problem = msgspec.json.decode(body, type=Problem)
    except msgspec.DecodeError as error:
        raise Failure(
            f"cannot read the daemon's reply ({error}); restart it if Turnout was upgraded"
        ) from None
    raise _ERRORS.get(status, Failure)(problem.error)
