"""The functions that answer the control API. `handles` ties each one to its route."""

import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from turnout.api.backend import Backend
from turnout.api.server import user_at
from turnout.api.web_pairings import Pairing
from turnout.control.routes import Gives, Route, Takes


class Call(NamedTuple):
    daemon: Backend
    connection: socket.socket
    pairing: Pairing | None = None  # of the LAN device that calls

    def user(self) -> int | None:
        """The local user who calls, or who paired the device that does."""
        return self.pairing.asker if self.pairing else user_at(self.connection)


Handler = Callable[[Call, Takes], Awaitable[Gives]]

HANDLERS: dict[Route[Any, Any], Handler[Any, Any]] = {}


def handles(route: Route[Takes, Gives]) -> Callable[[Handler[Takes, Gives]], Handler[Takes, Gives]]:
    def register(handler: Handler[Takes, Gives]) -> Handler[Takes, Gives]:
        HANDLERS[route] = handler
        return handler

    return register
