"""Ties each route to the function that answers it."""

import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from turnout.control.routes import Gives, Route, Takes

if TYPE_CHECKING:
    from turnout.daemon.daemon import Daemon


class Call(NamedTuple):
    daemon: "Daemon"
    connection: socket.socket


Handler = Callable[[Call, Takes], Awaitable[Gives]]

HANDLERS: dict[Route[Any, Any], Handler[Any, Any]] = {}


def handles(route: Route[Takes, Gives]) -> Callable[[Handler[Takes, Gives]], Handler[Takes, Gives]]:
    def register(handler: Handler[Takes, Gives]) -> Handler[Takes, Gives]:
        HANDLERS[route] = handler
        return handler

    return register
