"""The control API: versioned HTTP and JSON on a Unix socket."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Protocol, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from turnout.config.edits import EditRequest, SetGateway, SetKillSwitch
from turnout.config.errors import StaleRevision
from turnout.config.model import Config
from turnout.control import transport
from turnout.control.limits import MAX_EXPLAIN_BATCH, MAX_LOG_ENTRIES, MAX_REQUEST_BYTES
from turnout.control.messages import (
    Applied,
    ExecRequest,
    ExplainOutcome,
    ExplainQuery,
    Explanation,
    FlowInfo,
    LogEntry,
    Outline,
    PauseRequest,
    Pinned,
    Problem,
    Status,
    TrialRequest,
)
from turnout.control.outline import outline_of
from turnout.core.errors import BadInput, Failure
from turnout.core.usage import Usage
from turnout.daemon.history import History

log = logging.getLogger(__name__)

MAX_CONCURRENT_EXPLAINS = 32  # for each request; any of them may wait for a resolver
SHUTDOWN_SECONDS = 1.0

Body = TypeVar("Body")


class Controlled(Protocol):
    """What the API needs of the daemon. It reports errors as BadInput or Failure."""

    @property
    def config(self) -> Config: ...

    @property
    def history(self) -> History: ...

    async def status(self) -> Status: ...

    async def flows(self) -> list[FlowInfo]: ...

    def log(self, after: int, limit: int) -> list[LogEntry]:
        """The newest `limit` entries whose id is above `after`, oldest first. Ids count from 1."""

    async def explain(self, query: ExplainQuery) -> Explanation: ...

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


async def _status(daemon: Controlled, request: web.Request) -> Status:
    return await daemon.status()


async def _outline(daemon: Controlled, request: web.Request) -> Outline:
    return outline_of(daemon.config)


async def _flows(daemon: Controlled, request: web.Request) -> list[FlowInfo]:
    return await daemon.flows()


async def _log(daemon: Controlled, request: web.Request) -> list[LogEntry]:
    try:
        query = msgspec.convert(dict(request.query), _LogQuery, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"bad query: {error}") from None
    return daemon.log(query.after, query.limit)


async def _explain(daemon: Controlled, request: web.Request) -> list[ExplainOutcome]:
    queries = await _body(request, list[ExplainQuery])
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


async def _reload(daemon: Controlled, request: web.Request) -> Applied:
    return await daemon.reload()


async def _edit(daemon: Controlled, request: web.Request) -> Applied:
    return await daemon.edit(await _body(request, EditRequest))


async def _pause(daemon: Controlled, request: web.Request) -> Applied:
    return await daemon.pause((await _body(request, PauseRequest)).seconds)


async def _resume(daemon: Controlled, request: web.Request) -> Applied:
    return await daemon.resume()


async def _trial(daemon: Controlled, request: web.Request) -> Applied:
    trial = await _body(request, TrialRequest)
    return await daemon.try_switch(trial.switch, trial.seconds)


async def _confirm(daemon: Controlled, request: web.Request) -> Applied:
    return await daemon.confirm()


async def _exec(daemon: Controlled, request: web.Request) -> Pinned:
    via = (await _body(request, ExecRequest)).via
    return await daemon.pin_command(_peer_pid(request), via)


async def _portal(daemon: Controlled, request: web.Request) -> Pinned:
    seconds = (await _body(request, PauseRequest)).seconds
    return await daemon.open_portal(_peer_pid(request), seconds)


def _peer_pid(request: web.Request) -> int:
    return transport.peer_pid(request.get_extra_info("socket"))


async def _usage(daemon: Controlled, request: web.Request) -> Usage:
    return await daemon.history.read()


async def _wipe_usage(daemon: Controlled, request: web.Request) -> Usage:
    await daemon.history.wipe()
    return Usage()


Endpoint = Callable[[Controlled, web.Request], Awaitable[object]]

# An endpoint returns a message or raises; access, encoding and errors are handled for it.
ROUTES: dict[tuple[str, str], Endpoint] = {
    ("GET", "/v1/status"): _status,
    ("GET", "/v1/outline"): _outline,
    ("GET", "/v1/flows"): _flows,
    ("GET", "/v1/log"): _log,
    ("POST", "/v1/explain"): _explain,
    ("POST", "/v1/reload"): _reload,
    ("POST", "/v1/edit"): _edit,
    ("POST", "/v1/pause"): _pause,
    ("POST", "/v1/resume"): _resume,
    ("POST", "/v1/trial"): _trial,
    ("POST", "/v1/confirm"): _confirm,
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


async def serve_control(daemon: Controlled, path: Path) -> ControlServer:
    """Answers on `path`, replacing a stale socket: the caller holds the single-instance lock."""
    app = web.Application(
        middlewares=[_report_problems, _admission(daemon)], client_max_size=MAX_REQUEST_BYTES
    )
    for (method, route), endpoint in ROUTES.items():
        app.router.add_route(method, route, _handler(daemon, endpoint))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
    async with AsyncExitStack() as resources:
        try:
            listener = resources.enter_context(transport.listening(path))
        except OSError as error:
            raise Failure(f"{path}: cannot make the control socket: {error.strerror}") from None
        await runner.setup()
        resources.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        return ControlServer(resources.pop_all())


def _admission(daemon: Controlled) -> Middleware:
    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.get_extra_info("socket")
        users = daemon.config.control.users
        if connection is None or not transport.may_control(transport.peer_uid(connection), users):
            refusal = (
                "permission denied; only the daemon's owner, root and control.users may use it"
            )
            return _reply(Problem(refusal), 403)
        return await handler(request)

    return admit


@web.middleware
async def _report_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StaleRevision as error:
        return _reply(Problem(str(error)), 409)
    except BadInput as error:
        return _reply(Problem(str(error)), 400)
    except Failure as error:
        return _reply(Problem(str(error)), 500)
    except web.HTTPException as error:
        return _reply(Problem(f"{request.method} {request.path}: {error.reason}"), error.status)
    except Exception as error:
        log.exception("the control request %s %s failed", request.method, request.raw_path)
        return _reply(Problem(f"internal error ({type(error).__name__}); see `turnout log`"), 500)


def _handler(daemon: Controlled, endpoint: Endpoint) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return _reply(await endpoint(daemon, request))

    return handle


async def _body(request: web.Request, shape: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError, ConnectionError) as error:
        raise BadInput(f"bad request: {error}") from None


def _reply(message: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(message)
    return web.Response(body=body, status=status, content_type="application/json")
