"""The functions that answer the control API. `handles` ties each one to its route."""

import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from turnout.api.backend import Backend
from turnout.control.routes import Gives, Route, Takes


class Call(NamedTuple):
    daemon: Backend
    connection: socket.socket


Handler = Callable[[Call, Takes], Awaitable[Gives]]

HANDLERS: dict[Route[Any, Any], Handler[Any, Any]] = {}


def handles(route: Route[Takes, Gives]) -> Callable[[Handler[Takes, Gives]], Handler[Takes, Gives]]:
    def register(handler: Handler[Takes, Gives]) -> Handler[Takes, Gives]:
        HANDLERS[route] = handler
        return handler

    return register
