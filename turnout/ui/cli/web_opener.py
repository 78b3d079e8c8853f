"""Opens a secret link in the user's browser without putting it on a command line.

The browser is sent to a port of this process, which redirects it once. On Linux the port answers
only its user, which also suits Snap and Flatpak browsers, as they cannot read a private file.
Elsewhere, and for root, the port's URL is kept in such a file.
"""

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
from typing import Any

from turnout.control.loopback import LOOPBACK
from turnout.core.errors import Failure
from turnout.ui.cli.browser import invoking_user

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


class _Redirector(ThreadingHTTPServer):
    timeout = 0.05

    def __init__(self, uid: int | None, reply: tuple[int, dict[str, str], str]) -> None:
        super().__init__((LOOPBACK, 0), _RedirectHandler)
        self.uid, self.reply, self.was_used = uid, reply, False
        self.path = f"/{secrets.token_urlsafe()}"
        self.url = f"http://{LOOPBACK}:{self.socket.getsockname()[1]}{self.path}"

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # without the look-up of this machine's name

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that leaves early is of no interest."""

    def admits(self, path: str, connection: socket.socket) -> bool:
        if not secrets.compare_digest(path.encode(), self.path.encode()):
            return False
        if self.uid is None or sys.platform != "linux":
            return True
        from turnout.apps.owners.sockets_linux import peer_user

        return peer_user(connection) == self.uid


class _RedirectHandler(BaseHTTPRequestHandler):
    server: _Redirector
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
        with (
            _Redirector(uid, (status, headers, text)) as redirector,
            _url_for(redirector, user) as target,
        ):
            opener = _start(target, environment, user)
            deadline = time.monotonic() + WAIT_SECONDS
            while not redirector.was_used:
                if opener is not None and opener.poll():
                    raise Failure(f"the browser did not start (status {opener.returncode})")
                if time.monotonic() > deadline:
                    raise Failure(f"no browser came within {WAIT_SECONDS:.0f} s")
                redirector.handle_request()
    except OSError as error:
        raise Failure(f"no browser could be started ({error.strerror})") from None


@contextlib.contextmanager
def _url_for(redirector: _Redirector, user: dict[str, Any]) -> Iterator[str]:
    if redirector.uid is not None:
        yield redirector.url
        return
    with tempfile.TemporaryDirectory(prefix="turnout-", ignore_cleanup_errors=True) as folder:
        page = Path(folder, "open.html")
        page.write_text(
            f'<!doctype html><meta http-equiv="refresh" content="0;url={redirector.url}">'
        )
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
