"""Handlers for temporary overrides, which are never written to the file."""

import socket

from turnout.api.handlers import Call, handles
from turnout.control import routes, transport
from turnout.control.messages import Applied, ExecRequest, PauseRequest, Pinned, TrialRequest
from turnout.control.routes import Nothing
from turnout.core.errors import Failure


@handles(routes.PAUSE)
async def pause(call: Call, request: PauseRequest) -> Applied:
    return await call.daemon.pause(request.seconds)


@handles(routes.RESUME)
async def resume(call: Call, _: Nothing) -> Applied:
    return await call.daemon.resume()


@handles(routes.TRIAL)
async def trial(call: Call, request: TrialRequest) -> Applied:
    return await call.daemon.try_switch(request.switch, request.seconds)


@handles(routes.CONFIRM)
async def confirm(call: Call, _: Nothing) -> Applied:
    return await call.daemon.confirm()


@handles(routes.REVERT)
async def revert(call: Call, _: Nothing) -> Applied:
    return await call.daemon.revert()


@handles(routes.EXEC)
async def pin_command(call: Call, request: ExecRequest) -> Pinned:
    return await call.daemon.pin_command(_peer_pid(call.connection), request.via)


@handles(routes.PORTAL)
async def open_portal(call: Call, request: PauseRequest) -> Pinned:
    return await call.daemon.open_portal(_peer_pid(call.connection), request.seconds)


def _peer_pid(connection: socket.socket) -> int:
    if connection.family != socket.AF_INET:
        return transport.peer_pid(connection)
    from turnout.apps.owners.system_portable import pid_at

    if (pid := pid_at("tcp", connection.getpeername(), connection.getsockname())) is None:
        raise Failure("cannot tell which process sent the request")
    return pid
