"""Installed applications, their routes, and the history behind suggestions."""

from turnout.control import routes
from turnout.control.routes import Nothing
from turnout.core.usage import Usage
from turnout.daemon.handlers.registry import Call, handles


@handles(routes.USAGE)
async def usage(call: Call, _: Nothing) -> Usage:
    return await call.daemon.history.read()


@handles(routes.WIPE_USAGE)
async def wipe_usage(call: Call, _: Nothing) -> Usage:
    await call.daemon.history.wipe()
    return Usage()
