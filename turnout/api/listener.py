"""The control API's listener: a Unix socket, or else loopback TCP."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from turnout.api.backend import Backend
from turnout.api.dispatch import dispatch
from turnout.api.server import Admission, ByToken, ByUser, Reply, Request, serving
from turnout.control import loopback, transport
from turnout.core.errors import Failure


class ControlServer:
    def __init__(self, resources: AsyncExitStack) -> None:
        self._resources = resources

    async def close(self) -> None:
        """Stops answering and removes the socket."""
        await self._resources.aclose()


async def serve_control(
    daemon: Backend, path: Path, stop: Callable[[], None] | None = None
) -> ControlServer:
    """Answers on `path`, replacing a stale socket: the caller holds the single-instance lock.

    `stop` is offered to clients. It is for systems where no signal stops a process cleanly.
    """

    async def handle(request: Request) -> Reply:
        if stop is not None and (request.method, request.path) == ("POST", "/v1/stop"):
            stop()
            return Reply(200, {})
        return await dispatch(daemon, request)

    async with AsyncExitStack() as resources:
        try:
            if loopback.is_needed():
                listener, token = resources.enter_context(loopback.listening(path.parent))
                admission: Admission = ByToken(token)
                daemon.close_off(listener.getsockname()[1])
            else:
                listener = resources.enter_context(transport.listening(path))
                admission = ByUser(lambda: daemon.config.control.users)
        except OSError as error:
            raise Failure(f"{path}: cannot make the control socket: {error.strerror}") from None
        await resources.enter_async_context(serving(listener, admission, handle))
        return ControlServer(resources.pop_all())
