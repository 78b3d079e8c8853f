"""`web`: opens the web app, signed in."""

import contextlib
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Annotated, Any

import typer

from turnout.control import routes
from turnout.control.client import AccessDenied, NotRunning
from turnout.control.loopback import LOOPBACK
from turnout.core.errors import BadInput, Failure
from turnout.ui.cli import output
from turnout.ui.cli.browser import invoking_user
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

# FOLDED:
# Takes the user's browser to a secret link, which no command line may hold.
#
# The browser is sent to a port of this process, which redirects it once. On Linux the port answers
# only its user, which also suits Snap and Flatpak browsers, as they cannot read a private file.
# Elsewhere, and for root, the way to the port is kept in such a file.

WAIT_SECONDS = 45.0
_NOTIFIERS = (
    ("notify-send", "--icon=dialog-error", "Turnout"),
    ("zenity", "--error", "--no-markup", "--text"),
    ("kdialog", "--error"),
    ("xmessage",),
)


def open_privately(url: str) -> None:
    """Returns once the browser has been sent there."""
    _show(303, {"Location": url}, "")


def show_problem(text: str) -> None:
    """For a command that has no terminal."""
    try:
        _show(200, {"Content-Type": "text/plain; charset=utf-8"}, text)
    except Failure:
        notify(text)


def notify(text: str) -> None:
    for command in _NOTIFIERS:
        with contextlib.suppress(OSError):
            if subprocess.run([*command, text], check=False).returncode == 0:
                return


class _Doorway(ThreadingHTTPServer):
    timeout = 0.05

    def __init__(self, uid: int | None, reply: tuple[int, dict[str, str], str]) -> None:
        super().__init__((LOOPBACK, 0), _Visit)
        self.uid, self.reply, self.was_used = uid, reply, False
        self.path = f"/{secrets.token_urlsafe()}"
        self.url = f"http://{LOOPBACK}:{self.socket.getsockname()[1]}{self.path}"

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # without the look-up of this machine's name

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A visitor who leaves early is of no interest."""

    def admits(self, path: str, connection: socket.socket) -> bool:
        if not secrets.compare_digest(path.encode(), self.path.encode()):
            return False
        if self.uid is None or sys.platform != "linux":
            return True
        from turnout.apps.owners.sockets_linux import peer_user

        return peer_user(connection) == self.uid


class _Visit(BaseHTTPRequestHandler):
    server: _Doorway
    timeout = 10

    def do_GET(self) -> None:
        if not self.server.admits(self.path, self.connection):
            self.send_error(403)
            return
        status, headers, text = self.server.reply
        body = text.encode(errors="replace")
        self.send_response(status)
        fixed = {"Content-Length": str(len(body)), "Cache-Control": "no-store"}
        for name, value in (headers | fixed).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.server.was_used = True

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _show(status: int, headers: dict[str, str], text: str) -> None:
    environment = dict(os.environ)
    user = invoking_user(environment)
    # Root's id proves nothing: the service's proxy ports connect with it, for anyone.
    uid = (user.get("user", os.geteuid()) or None) if sys.platform == "linux" else None
    if user and os.path.isdir(runtime := f"/run/user/{user['user']}"):
        environment["XDG_RUNTIME_DIR"] = runtime  # sudo drops it, and a browser needs it
    try:
        with _Doorway(uid, (status, headers, text)) as doorway, _way_to(doorway, user) as target:
            opener = _start(target, environment, user)
            deadline = time.monotonic() + WAIT_SECONDS
            while not doorway.was_used:
                if opener is not None and opener.poll():
                    raise Failure(f"the browser did not start (status {opener.returncode})")
                if time.monotonic() > deadline:
                    raise Failure(f"no browser came within {WAIT_SECONDS:.0f} s")
                doorway.handle_request()
    except OSError as error:
        raise Failure(f"no browser could be started ({error.strerror})") from None


@contextlib.contextmanager
def _way_to(doorway: _Doorway, user: dict[str, Any]) -> Iterator[str]:
    if doorway.uid is not None:
        yield doorway.url
        return
    with tempfile.TemporaryDirectory(prefix="turnout-", ignore_cleanup_errors=True) as folder:
        page = Path(folder, "open.html")
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={doorway.url}">')
        if sys.platform != "win32" and user:
            for path in (page, folder):
                os.chown(path, user["user"], user["group"])
        yield page.as_uri()


def _start(
    target: str, environment: dict[str, str], user: dict[str, Any]
) -> "subprocess.Popen[bytes] | None":
    if sys.platform == "win32":
        os.startfile(target)
        return None
    words = _opener(environment)
    is_templated = any("%s" in word for word in words)
    argv = [word.replace("%s", target) for word in words] if is_templated else [*words, target]
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(argv, env=environment, start_new_session=True, **user | quiet)


def _opener(environment: dict[str, str]) -> list[str]:
    with contextlib.suppress(ValueError):
        if chosen := shlex.split(environment.get("BROWSER", "").partition(os.pathsep)[0]):
            return chosen
    if sys.platform == "darwin":
        return ["open"]
    if not (environment.get("DISPLAY") or environment.get("WAYLAND_DISPLAY")):
        raise Failure("this session has no desktop")
    for name in ("xdg-open", "x-www-browser", "firefox", "chromium"):
        if shutil.which(name):
            return [name]
    raise Failure("no browser was found")


app = new_app()


@app.command(
    cls=Command, epilog=examples("turnout web", "turnout web --print", "turnout web --sign-out")
)
def web(
    ctx: typer.Context,
    only_print: Annotated[
        bool, typer.Option("--print", "--no-open", help="Print the link, and open nothing.")
    ] = False,
    sign_out: Annotated[bool, typer.Option("--sign-out", help="Sign every browser out.")] = False,
    from_launcher: Annotated[bool, typer.Option("--from-launcher", hidden=True)] = False,
) -> None:
    """Open the web app in your browser, signed in.

    A link signs one browser in, within two minutes. With --json it is printed, not opened.
    """

    invocation = Invocation(ctx)
    if sign_out:
        if only_print:
            raise BadInput("--sign-out makes no link, so it takes no --print")
        _sign_out(invocation)
        return
    try:
        url = _link(invocation)
    except Failure as error:
        if from_launcher:
            show_problem(f"Turnout cannot open: {error}.")
        raise
    if invocation.json:
        output.say_json({"url": url})
    elif only_print:
        output.say(url)
    else:
        try:
            open_privately(url)
        except Failure as error:
            if from_launcher:  # whose output goes to a log, which is no place for the link
                notify(f"Turnout cannot open: {error}. Run `turnout web --print`.")
                raise
            output.hint(f"Open this link within two minutes, since {error}:")
            output.say(url)
        else:
            output.say(f"Opened {url.partition('#')[0]} in your browser.")


def _link(invocation: Invocation) -> str:
    try:
        return invocation.client.call(routes.WEB).url
    except NotRunning as error:
        raise NotRunning(f"{error}, or as a service with `sudo turnout service install`") from None
    except AccessDenied as error:
        raise AccessDenied(f"{error}; have your name added there, or use sudo") from None


def _sign_out(invocation: Invocation) -> None:
    signed_out = invocation.client.call(routes.WEB_SIGN_OUT)
    if invocation.json:
        output.say_json(signed_out)
    else:
        output.say(f"Signed {output.count(signed_out.sessions, 'browser')} out.")
