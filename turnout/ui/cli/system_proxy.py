"""`system-proxy`: points the desktop's proxy setting at Turnout, and puts it back."""

import contextlib
import os
import sys
from enum import StrEnum
from typing import Annotated

import typer

from turnout.control import routes
from turnout.control.client import NotRunning
from turnout.control.messages import SystemProxyRequest, SystemProxyStatus
from turnout.core.addresses import show_endpoint
from turnout.core.errors import Failure
from turnout.storage.paths import SYSTEM_STATE, state_dir
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

app = new_app()


class Position(StrEnum):
    ON = "on"
    OFF = "off"


@app.command(
    "system-proxy",
    cls=Command,
    epilog=examples("turnout system-proxy on", "turnout system-proxy off"),
)
def system_proxy(
    ctx: typer.Context,
    position: Annotated[
        Position | None, typer.Argument(help="Leave it out to see the present state.")
    ] = None,
) -> None:
    """Point the desktop's proxy setting at Turnout, or put it back.

    Browsers then follow your rules, with no root. Programs that ignore the setting are not
    covered.
    """
    invocation = Invocation(ctx)
    if position and sys.platform == "darwin" and not os.access(state_dir(), os.W_OK):
        # There the setting is the whole machine's, so root's service can keep it.
        request = SystemProxyRequest(position is Position.ON)
        status, said = invocation.client.call(routes.SET_SYSTEM_PROXY, request), None
    else:
        status, said = _switch(invocation, position)
    if invocation.json:
        output.say_json(status)
        return
    if status.state == "on" and (target := status.target):
        place = show_endpoint(target.address, target.http_port)
        output.say(f"The desktop's proxy setting points at Turnout, {place}.")
        output.say("Programs that ignore the setting are not covered: they go direct.")
        if target.needs_password:
            output.say("Browsers will ask for a name and password from `proxy.users`.")
    if status.state == "off":
        said = said or "The system proxy is off."
    if said:
        output.say(said)
    if status.state != "off" and status.warning:
        output.warn(status.warning)


def _switch(
    invocation: Invocation, position: Position | None
) -> tuple[SystemProxyStatus, str | None]:
    """Done here, since this process is in the desktop's session and the daemon may not be."""
    from turnout.system_proxy.desktops import desktop_caution
    from turnout.system_proxy.session import desktop_state
    from turnout.system_proxy.setting import ProxySetting

    folder = desktop_state(state_dir())
    setting = ProxySetting.of(folder)
    if position is Position.OFF:
        said = setting.put_back()
        with contextlib.suppress(Failure):  # asking makes a daemon look again
            invocation.client.call(routes.SYSTEM_PROXY)
        return SystemProxyStatus("off"), said
    try:
        known = invocation.client.call(routes.SYSTEM_PROXY)
    except NotRunning:
        if position is Position.ON:
            raise
        if (record := setting.record()) is None:
            return SystemProxyStatus("off"), None
        if record.is_put_back:
            return SystemProxyStatus("off"), "The system proxy is off until Turnout starts again."
        return SystemProxyStatus("broken", record.target), (
            "The desktop's proxy setting points at Turnout, which is not running. "
            "Start it, or run `turnout system-proxy off`."
        )
    if position is Position.ON:
        if known.target is None:
            raise Failure(known.problem)
        if folder == SYSTEM_STATE and sys.platform == "linux":
            raise Failure("the setting is a user's own: run this as the desktop's user")
        setting.point_at(known.target)
        known = invocation.client.call(routes.SYSTEM_PROXY)
    if folder == state_dir() or setting.record() is None:
        known.warning = known.warning or desktop_caution()
        return known, None
    if known.target and setting.points_at(known.target):
        return SystemProxyStatus("on", known.target, warning=desktop_caution()), (
            "Turnout runs as another user, so the setting stays as it is if Turnout stops or its "
            "port changes. `turnout system-proxy off` and `turnout down` put it back."
        )
    return SystemProxyStatus("broken", known.target), (
        "The desktop's proxy setting no longer points at Turnout's port. "
        "`turnout system-proxy on` sets it again."
    )
