"""The daemon's state and its file."""

from turnout.config.edits import EditRequest
from turnout.control import routes
from turnout.control.messages import Applied, Outline, Status
from turnout.control.outline import outline_of
from turnout.control.routes import Nothing
from turnout.daemon.handlers.registry import Call, handles


@handles(routes.STATUS)
async def status(call: Call, _: Nothing) -> Status:
    return await call.daemon.status()


@handles(routes.OUTLINE)
async def outline(call: Call, _: Nothing) -> Outline:
    return outline_of(call.daemon.config)


@handles(routes.RELOAD)
async def reload(call: Call, _: Nothing) -> Applied:
    return await call.daemon.reload()


@handles(routes.EDIT)
async def edit(call: Call, request: EditRequest) -> Applied:
    return await call.daemon.edit(request)
