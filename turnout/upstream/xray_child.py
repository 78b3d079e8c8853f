"""One Xray process, from finding the program to reaping it."""

import asyncio
import json
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Final, NamedTuple

from turnout.core.errors import Failure
from turnout.core.text import printable
from turnout.engines.xray import LOOPBACK, ChildUser, child_config
from turnout.nodes.model import XrayNode
from turnout.upstream.programs import find_program, launcher_command
from turnout.upstream.sockets import any_writable, readable

START_TIMEOUT: Final = 10.0
MAX_LINE_BYTES: Final = 16384
MAX_SHOWN_CHARACTERS: Final = 300
MAX_LINES_LOGGED: Final = 20  # for each child; the rest go to the debug level

_BAD_CONFIG_STATUSES = (2, 23)  # a panic, and Xray's own status for a config it refuses
_READY = re.compile(r"Xray \S+ started")
_COMPLAINT = re.compile(r"\[Error\]|Failed to start|^panic|^fatal|^\w*Error")
_SECRET_KEYS = frozenset(
    {"user", "pass", "id", "password", "encryption", "publicKey", "shortId", "mldsa65Verify"}
    | {"path", "serviceName", "spiderX", "extra", "secretKey", "preSharedKey"}
)
# Xray reads further settings from these.
_FOREIGN_VARIABLE = re.compile(r"(xray|v2ray)[._].*|.*_proxy", re.IGNORECASE)

log = logging.getLogger(__name__)


class Target(NamedTuple):
    node: XrayNode
    address: str


def find_xray() -> list[str]:
    """The command that starts Xray. The working directory has no say in it."""
    if binary := find_program("xray"):
        return launcher_command("program", binary, "run", "-config", "stdin:", "-format", "json")
    here = ""
    with suppress(FileNotFoundError):
        here = os.getcwd()
    libraries = [path for path in sys.path if os.path.isabs(path) and path != here]
    spec = PathFinder.find_spec("xray", libraries)
    if spec and spec.origin and spec.submodule_search_locations:
        return launcher_command("bindings", str(Path(spec.origin).parents[1]))
    raise Failure(
        "vless, vmess, trojan and ss nodes need Xray, which is not installed. So does WireGuard"
        " without root, or with neither its kernel module nor wireguard-go. Put `xray` on PATH,"
        " or install Turnout with its xray extra: pip install '.[xray]' in the checkout"
    )


class XrayChild:
    """Must be made on the event loop's thread: the kernel kills it when that thread ends."""

    def __init__(self, command: list[str], targets: Collection[Target], mark: int | None) -> None:
        self.users = {
            target: ChildUser(secrets.token_hex(8), secrets.token_hex(16), *target)
            for target in targets
        }
        self.port = _free_port()
        config = child_config(list(self.users.values()), self.port, mark)
        self._secrets = sorted(set(_secrets_in(config)), key=len, reverse=True)
        self._complaint = ""
        self._lines_logged = 0
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=os.sep,
            env={k: v for k, v in os.environ.items() if not _FOREIGN_VARIABLE.fullmatch(k)},
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.life = asyncio.create_task(self._attend(json.dumps(config).encode()))

    @property
    def refused_config(self) -> bool:
        return not self._ready.done() and self._process.returncode in _BAD_CONFIG_STATUSES

    @property
    def last_words(self) -> str:
        status = self._process.returncode or 0
        cause = f"signal {-status}" if status < 0 else f"status {status}"
        return f"{cause}: {self._complaint}" if self._complaint else cause

    async def started(self) -> bool:
        await asyncio.wait(
            [self._ready, self.life], timeout=START_TIMEOUT, return_when=asyncio.FIRST_COMPLETED
        )
        if not self._ready.done() and not self.life.done():
            self._complaint = f"not ready within {START_TIMEOUT:.0f} s"
        return self._ready.done() and not self.life.done()

    async def stop(self) -> None:
        self._kill()
        await asyncio.wait([self.life])

    def _kill(self) -> None:
        """Xray keeps no state to save. The whole group goes, in case `xray` is a wrapper."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    async def _attend(self, config: bytes) -> None:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None and stdout is not None
        try:
            with stdout:
                with stdin, suppress(BrokenPipeError):
                    await _write_all(stdin.fileno(), config)
                await self._read_output(stdout.fileno())
        finally:
            self._kill()
            while self._process.poll() is None:
                await asyncio.sleep(0.005)

    async def _read_output(self, descriptor: int) -> None:
        pending = b""
        while True:
            await readable(descriptor)
            data = os.read(descriptor, MAX_LINE_BYTES)
            *lines, pending = (pending + (data or b"\n")).split(b"\n")
            pending = pending[:MAX_LINE_BYTES]
            for line in filter(None, lines):
                self._note(line.decode(errors="replace"))
            if not data:
                return

    def _note(self, line: str) -> None:
        if _READY.search(line) and not self._ready.done():
            self._ready.set_result(None)
        for secret in self._secrets:
            line = line.replace(secret, "***")
        line = printable(line[:MAX_SHOWN_CHARACTERS])
        level = logging.DEBUG
        if _COMPLAINT.search(line):
            self._complaint = line
            if self._ready.done() and self._lines_logged < MAX_LINES_LOGGED:
                self._lines_logged += 1
                level = logging.WARNING
        log.log(level, "Xray: %s", line)


async def _write_all(descriptor: int, data: bytes) -> None:
    os.set_blocking(descriptor, False)
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            await any_writable([descriptor], START_TIMEOUT)


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind((LOOPBACK, 0))
        return int(sock.getsockname()[1])


def _secrets_in(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, secret or key in _SECRET_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, secret)
    elif secret and isinstance(value, str) and value not in ("", "/", "none"):
        yield value
