"""Handlers for the desktop's proxy setting."""

from turnout.api.handlers import Call, handles
from turnout.control import routes
from turnout.control.messages import SystemProxyRequest, SystemProxyStatus
from turnout.control.routes import Nothing


@handles(routes.SYSTEM_PROXY)
async def system_proxy(call: Call, _: Nothing) -> SystemProxyStatus:
    return await call.daemon.system_proxy.status()


@handles(routes.SET_SYSTEM_PROXY)
async def set_system_proxy(call: Call, request: SystemProxyRequest) -> SystemProxyStatus:
    return await call.daemon.system_proxy.switch(request.enabled)
