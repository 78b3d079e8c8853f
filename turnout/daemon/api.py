"""The control API: versioned HTTP and JSON on a Unix socket, or else on loopback TCP."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Protocol, TypeVar

import msgspec

from turnout.config.edits import EditRequest, SetGateway, SetKillSwitch
from turnout.config.errors import StaleRevision
from turnout.config.model import Config
from turnout.control import loopback, transport
from turnout.control.limits import MAX_EXPLAIN_BATCH, MAX_LOG_ENTRIES
from turnout.control.lists import describe_lists
from turnout.control.messages import (
    Applied,
    ExecRequest,
    ExplainOutcome,
    ExplainQuery,
    Explanation,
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
from turnout.control.outline import outline_of
from turnout.core.errors import BadInput, Failure
from turnout.core.usage import Usage
from turnout.daemon.admission import Admission, ByToken, ByUser
from turnout.daemon.control_server import Reply, Request, serving
from turnout.daemon.history import History
from turnout.daemon.refresher import Refresher

log = logging.getLogger(__name__)

MAX_CONCURRENT_EXPLAINS = 32  # for each request; any of them may wait for a resolver

Body = TypeVar("Body")


class Controlled(Protocol):
    """What the API needs of the daemon. It reports errors as BadInput or Failure."""

    @property
    def config(self) -> Config: ...

    @property
    def history(self) -> History: ...

    @property
    def refresher(self) -> Refresher: ...

    async def status(self) -> Status: ...

    async def flows(self) -> list[FlowInfo]: ...

    def log(self, after: int, limit: int) -> list[LogEntry]:
        """The newest `limit` entries whose id is above `after`, oldest first. Ids count from 1."""

    async def explain(self, query: ExplainQuery) -> Explanation: ...

    async def test_nodes(self, request: NodeTestRequest) -> list[NodeTest]: ...

    async def reload(self) -> Applied: ...

    async def edit(self, request: EditRequest) -> Applied: ...

    async def pause(self, seconds: float) -> Applied: ...

    async def resume(self) -> Applied: ...

    async def try_switch(self, switch: SetGateway | SetKillSwitch, seconds: float) -> Applied: ...

    async def confirm(self) -> Applied: ...

    async def pin_command(self, pid: int, action: str) -> Pinned: ...

    async def open_portal(self, pid: int, seconds: float) -> Pinned: ...


class _LogQuery(msgspec.Struct, forbid_unknown_fields=True):
    after: Annotated[int, msgspec.Meta(ge=0)] = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_LOG_ENTRIES)] = 100


async def _status(daemon: Controlled, request: Request) -> Status:
    return await daemon.status()


async def _outline(daemon: Controlled, request: Request) -> Outline:
    return outline_of(daemon.config)


async def _flows(daemon: Controlled, request: Request) -> list[FlowInfo]:
    return await daemon.flows()


async def _log(daemon: Controlled, request: Request) -> list[LogEntry]:
    try:
        query = msgspec.convert(request.query, _LogQuery, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"bad query: {error}") from None
    return daemon.log(query.after, query.limit)


async def _explain(daemon: Controlled, request: Request) -> list[ExplainOutcome]:
    queries = _body(request, list[ExplainQuery])
    if len(queries) > MAX_EXPLAIN_BATCH:
        raise BadInput(f"a request may hold at most {MAX_EXPLAIN_BATCH} queries")
    outcomes = [ExplainOutcome() for _ in queries]
    pending = zip(queries, outcomes, strict=True)

    async def work() -> None:
        for query, outcome in pending:
            try:
                outcome.explanation = await daemon.explain(query)
            except BadInput as error:
                outcome.error = str(error)
            await asyncio.sleep(0)  # traffic goes on during a long batch

    await asyncio.gather(*(work() for _ in queries[:MAX_CONCURRENT_EXPLAINS]))
    return outcomes


async def _test_nodes(daemon: Controlled, request: Request) -> list[NodeTest]:
    return await daemon.test_nodes(_body(request, NodeTestRequest))


async def _reload(daemon: Controlled, request: Request) -> Applied:
    return await daemon.reload()


async def _edit(daemon: Controlled, request: Request) -> Applied:
    return await daemon.edit(_body(request, EditRequest))


async def _pause(daemon: Controlled, request: Request) -> Applied:
    return await daemon.pause(_body(request, PauseRequest).seconds)


async def _resume(daemon: Controlled, request: Request) -> Applied:
    return await daemon.resume()


async def _trial(daemon: Controlled, request: Request) -> Applied:
    trial = _body(request, TrialRequest)
    return await daemon.try_switch(trial.switch, trial.seconds)


async def _confirm(daemon: Controlled, request: Request) -> Applied:
    return await daemon.confirm()


async def _exec(daemon: Controlled, request: Request) -> Pinned:
    via = _body(request, ExecRequest).via
    return await daemon.pin_command(_peer_pid(request), via)


async def _portal(daemon: Controlled, request: Request) -> Pinned:
    seconds = _body(request, PauseRequest).seconds
    return await daemon.open_portal(_peer_pid(request), seconds)


def _peer_pid(request: Request) -> int:
    connection = request.connection
    if connection.family != socket.AF_INET:
        return transport.peer_pid(connection)
    from turnout.apps.owner_system_portable import pid_at

    if (pid := pid_at("tcp", connection.getpeername(), connection.getsockname())) is None:
        raise Failure("cannot tell which process sent the request")
    return pid


async def _lists(daemon: Controlled, request: Request) -> list[ListInfo]:
    return await asyncio.to_thread(describe_lists, daemon.config, _body(request, ListQuery).name)


async def _update(daemon: Controlled, request: Request) -> list[Transfer]:
    wanted = _body(request, UpdateRequest)
    return daemon.refresher.update(wanted.names, wanted.only_missing)


async def _transfers(daemon: Controlled, request: Request) -> list[Transfer]:
    return daemon.refresher.transfers()


async def _usage(daemon: Controlled, request: Request) -> Usage:
    return await daemon.history.read()


async def _wipe_usage(daemon: Controlled, request: Request) -> Usage:
    await daemon.history.wipe()
    return Usage()


Endpoint = Callable[[Controlled, Request], Awaitable[object]]

# An endpoint returns a message or raises; access, encoding and errors are handled for it.
ROUTES: dict[tuple[str, str], Endpoint] = {
    ("GET", "/v1/status"): _status,
    ("GET", "/v1/outline"): _outline,
    ("GET", "/v1/flows"): _flows,
    ("GET", "/v1/log"): _log,
    ("POST", "/v1/explain"): _explain,
    ("POST", "/v1/nodes/test"): _test_nodes,
    ("POST", "/v1/reload"): _reload,
    ("POST", "/v1/edit"): _edit,
    ("POST", "/v1/pause"): _pause,
    ("POST", "/v1/resume"): _resume,
    ("POST", "/v1/trial"): _trial,
    ("POST", "/v1/confirm"): _confirm,
    ("POST", "/v1/lists"): _lists,
    ("POST", "/v1/downloads"): _update,
    ("GET", "/v1/downloads"): _transfers,
    ("GET", "/v1/usage"): _usage,
    ("POST", "/v1/usage/wipe"): _wipe_usage,
    ("POST", "/v1/exec"): _exec,
    ("POST", "/v1/portal"): _portal,
}


class ControlServer:
    def __init__(self, resources: AsyncExitStack) -> None:
        self._resources = resources

    async def close(self) -> None:
        """Stops answering and removes the socket."""
        await self._resources.aclose()


async def serve_control(
    daemon: Controlled, path: Path, stop: Callable[[], None] | None = None
) -> ControlServer:
    """Answers on `path`, replacing a stale socket: the caller holds the single-instance lock.

    `stop` is offered to clients. It is for systems where no signal stops a process cleanly.
    """

    async def handle(request: Request) -> Reply:
        if stop is not None and (request.method, request.path) == ("POST", "/v1/stop"):
            stop()
            return Reply(200, {})
        return await _handle(daemon, request)

    async with AsyncExitStack() as resources:
        try:
            if loopback.is_needed():
                listener, token = resources.enter_context(loopback.listening(path.parent))
                admission: Admission = ByToken(token)
            else:
                listener = resources.enter_context(transport.listening(path))
                admission = ByUser(lambda: daemon.config.control.users)
        except OSError as error:
            raise Failure(f"{path}: cannot make the control socket: {error.strerror}") from None
        await resources.enter_async_context(serving(listener, admission, handle))
        return ControlServer(resources.pop_all())


async def _handle(daemon: Controlled, request: Request) -> Reply:
    if (endpoint := ROUTES.get((request.method, request.path))) is None:
        is_known = any(path == request.path for _, path in ROUTES)
        status = HTTPStatus.METHOD_NOT_ALLOWED if is_known else HTTPStatus.NOT_FOUND
        return Reply(status, Problem(f"{request.method} {request.path}: {status.phrase}"))
    try:
        return Reply(200, msgspec.Raw(msgspec.json.encode(await endpoint(daemon, request))))
    except StaleRevision as error:
        return Reply(409, Problem(str(error)))
    except BadInput as error:
        return Reply(400, Problem(str(error)))
    except Failure as error:
        return Reply(500, Problem(str(error)))
    except Exception as error:
        log.exception("the control request %s %s failed", request.method, request.path)
        return Reply(500, Problem(f"internal error ({type(error).__name__}); see `turnout log`"))


def _body(request: Request, shape: type[Body]) -> Body:
    try:
        return msgspec.json.decode(request.body, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"bad request: {error}") from None
