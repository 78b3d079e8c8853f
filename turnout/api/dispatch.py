"""Finds a request's handler, decodes its message, and turns errors into HTTP statuses."""

import logging
from http import HTTPStatus
from importlib import import_module
from typing import Any

import msgspec

from turnout.api.backend import Backend
from turnout.api.handlers import HANDLERS, Call
from turnout.api.server import Denied, Reply, Request
from turnout.api.web_pairings import Pairing
from turnout.config.errors import StaleRevision
from turnout.control import routes
from turnout.control.messages import Problem
from turnout.control.routes import Document, EventStream, Nothing, Route
from turnout.core.errors import BadInput, Failure, NeedsRoot

log = logging.getLogger(__name__)

for _name in (
    "activity",
    "apps",
    "configuration",
    "file",
    "lists",
    "overrides",
    "rules",
    "system_proxy",
    "usage",
    "web",
):
    import_module(f"turnout.api.handlers.{_name}")

_ROUTES = {(route.method, route.path): route for route in routes.ALL}


async def dispatch(
    daemon: Backend, request: Request, from_browser: bool = False, pairing: Pairing | None = None
) -> Reply:
    """Answers a request that has been admitted. It does not raise."""
    route = _ROUTES.get((request.method, request.path))  # type: ignore[arg-type]
    if route is None:
        is_known = any(path == request.path for _, path in _ROUTES)
        status = HTTPStatus.METHOD_NOT_ALLOWED if is_known else HTTPStatus.NOT_FOUND
        return Reply(status, Problem(f"{request.method} {request.path}: {status.phrase}"))
    if from_browser and not route.for_browsers:
        return Reply(403, Problem(f"{route.path} is only offered on the control socket"))
    try:
        call = Call(daemon, request.connection, pairing)
        answer = await HANDLERS[route](call, _decode(route, request))
        if isinstance(answer, Document | EventStream):
            return Reply(200, answer)
        return Reply(200, msgspec.Raw(msgspec.json.encode(answer)))
    except StaleRevision as error:
        return Reply(409, Problem(str(error)))
    except Denied as error:
        return Reply(403, Problem(str(error)))
    except BadInput as error:
        return Reply(400, Problem(str(error)))
    except NeedsRoot as error:
        return Reply(500, Problem(str(error), needs_root=True))
    except (Failure, OSError) as error:  # such as no descriptor left, which is no bug
        return Reply(500, Problem(str(error)))
    except Exception as error:
        log.exception("the control request %s %s failed", request.method, request.path)
        return Reply(500, Problem(f"internal error ({type(error).__name__}); see `turnout log`"))


def _decode(route: Route[Any, Any], request: Request) -> object:
    if route.takes is Nothing:
        return Nothing()
    try:
        if route.method == "GET":
            return msgspec.convert(request.query, route.takes, strict=False)
        return msgspec.json.decode(request.body, type=route.takes)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"bad {'query' if route.method == 'GET' else 'request'}: {error}") from None
