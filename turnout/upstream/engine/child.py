"""Runs one engine process, and serves its pipes without holding up the event loop."""

import asyncio
import errno
import json
import logging
import os
import re
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, NamedTuple

from turnout.core.tasks import NextChange, readable, supervise, writable
from turnout.core.text import printable
from turnout.engines.common import LOOPBACK, ChildUser, Detour, Json
from turnout.nodes.model import ChildNode, Node
from turnout.nodes.wireguard import WireGuard
from turnout.upstream.handshake import Conversation
from turnout.upstream.programs import START_TIMEOUT, environment_for, kill, reap, until_frozen
from turnout.upstream.sockets import connect_tcp
from turnout.upstream.uplinks import uplinks

MAX_LINE_BYTES: Final = 16384
MAX_SHOWN_CHARACTERS: Final = 300
MAX_LINES_LOGGED: Final = 20  # for each child; the rest go to the debug level

_SOCKS_GREETING = b"\x05\x01\x02"
_PING_CONNECT_TIMEOUT = 3600.0  # the watchdog decides when to give up
_SECRET_KEYS = frozenset(
    {"user", "pass", "id", "password", "encryption", "publicKey", "shortId", "mldsa65Verify"}
    | {"path", "serviceName", "spiderX", "extra", "secretKey", "preSharedKey", "auth", "value"}
    | {"username", "uuid", "public_key", "short_id", "service_name", "private_key"}
    | {"pre_shared_key", "plugin_opts"}
)
# The engines read further settings from these.
_FOREIGN_VARIABLES = r"(?i)(xray|v2ray)[._].*|.*_proxy"

log = logging.getLogger(__name__)


class WatchedPipes:
    async def read(self, descriptor: int, limit: int) -> bytes:
        await readable(descriptor)
        return os.read(descriptor, limit)

    async def write(self, descriptor: int, data: bytes) -> None:
        if sys.platform != "win32":
            os.set_blocking(descriptor, False)
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                await writable(descriptor)

    def close(self) -> None:
        """The loop watches a pipe only during a call."""


class ThreadedPipes:
    """For Windows, where only sockets can be watched."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    async def read(self, descriptor: int, limit: int) -> bytes:
        return await asyncio.wrap_future(self._thread.submit(os.read, descriptor, limit))

    async def write(self, descriptor: int, data: bytes) -> None:
        try:
            while data:
                written = await asyncio.wrap_future(self._thread.submit(os.write, descriptor, data))
                data = data[written:]
        except OSError as error:
            if error.errno == errno.EINVAL:  # how Windows says that the reader has gone
                raise BrokenPipeError from error
            raise

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def make_pipes() -> WatchedPipes | ThreadedPipes:
    return ThreadedPipes() if sys.platform == "win32" else WatchedPipes()


class Target(NamedTuple):
    node: ChildNode
    address: str
    detour: Detour | None = None  # with one, `address` is an alias that only the detour knows


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Engine:
    name: str
    command: Callable[[], list[str]]  # reads its config from stdin; raises `Failure` if absent
    objection: Callable[[Node], str | None]  # what no build of it can do
    shortcoming: Callable[[Node], str | None]  # what is wrong with the installed one
    child_config: Callable[[Sequence[ChildUser], int, int | None], Json]
    ready: re.Pattern[str]
    complaint: re.Pattern[str]
    chatter: re.Pattern[bytes]  # lines not worth a look, which may come with every flow
    bad_config_statuses: tuple[int, ...]


class EngineChild:
    """Must be made on the event loop's thread: the kernel kills it when that thread ends."""

    def __init__(self, engine: Engine, targets: Collection[Target], mark: int | None) -> None:
        self._engine, command = engine, engine.command()
        self.users = {
            target: ChildUser(
                secrets.token_hex(8),
                secrets.token_hex(16),
                target.node,
                target.address,
                "" if target.detour else uplinks.link_towards(target.address),
                target.detour,
            )
            for target in targets
        }
        self.port = _free_port()
        config = engine.child_config(list(self.users.values()), self.port, mark)
        aliases = (host for target in targets for host in _aliases(target))
        self._secrets = sorted({*_secrets_in(config), *aliases}, key=len, reverse=True)
        self._mark = mark
        self._complaint = ""
        self._was_frozen = False
        self._lines_logged = 0
        self._pipes = make_pipes()
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=os.sep,
            env=environment_for("plain" if mark is None else "marking", _FOREIGN_VARIABLES),
            # Either keeps the terminal's Ctrl-C from it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pid = self._process.pid
        self.withdrawal = NextChange()  # when it is to get no more flows
        self.life = asyncio.create_task(self._attend(json.dumps(config).encode()))

    @property
    def is_stranded(self) -> bool:
        """Whether a node is now reached by another link than the child binds to."""
        users = (user for user in self.users.values() if not user.detour)
        return any(user.link != uplinks.link_towards(user.address) for user in users)

    @property
    def refused_config(self) -> bool:
        if self._ready.done() or "address already in use" in self._complaint:
            return False
        return self._process.returncode in self._engine.bad_config_statuses

    @property
    def last_words(self) -> str:
        if self._was_frozen:
            return "it was frozen"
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
        kill(self._process)
        await asyncio.wait([self.life])

    async def _attend(self, config: bytes) -> None:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None and stdout is not None
        watchdog = supervise(f"watch {self._engine.name}", self._end_if_frozen)
        try:
            with suppress(BrokenPipeError):
                await self._pipes.write(stdin.fileno(), config)
            stdin.close()
            await self._read_output(stdout.fileno())
        finally:
            self.withdrawal.announce()
            watchdog.cancel()
            kill(self._process)  # first, since it ends a read or write that blocks
            self._pipes.close()
            stdin.close()
            stdout.close()
            await reap(self._process)

    async def _end_if_frozen(self) -> None:
        await asyncio.wait([self._ready])
        symptom = await until_frozen(self.pid, self._ping)
        log.warning("%s (pid %d) is frozen: %s; ending it", self._engine.name, self.pid, symptom)
        self._was_frozen = True
        kill(self._process)

    async def _ping(self) -> None:
        sock, _ = await connect_tcp([LOOPBACK], self.port, self._mark, _PING_CONNECT_TIMEOUT)
        with sock:
            talk = Conversation(sock)
            await talk.send(_SOCKS_GREETING)
            await talk.take(2)

    async def _read_output(self, descriptor: int) -> None:
        pending = b""
        while True:
            data = await self._pipes.read(descriptor, MAX_LINE_BYTES)
            *lines, pending = (pending + (data or b"\n")).split(b"\n")
            pending = pending[:MAX_LINE_BYTES]
            for line in filter(None, lines):
                if not (self._ready.done() and self._engine.chatter.match(line)):
                    self._note(line.decode(errors="replace"))
            if not data:
                return

    def _note(self, line: str) -> None:
        if self._engine.ready.search(line) and not self._ready.done():
            self._ready.set_result(None)
        for secret in self._secrets:
            line = line.replace(secret, "***")
        line = printable(line[:MAX_SHOWN_CHARACTERS])
        level = logging.DEBUG
        if self._engine.complaint.search(line):
            self._complaint = line
            if self._ready.done() and self._lines_logged < MAX_LINES_LOGGED:
                self._lines_logged += 1
                level = logging.WARNING
        log.log(level, "%s: %s", self._engine.name, line)


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind((LOOPBACK, 0))
        return int(sock.getsockname()[1])


def _aliases(target: Target) -> list[str]:
    peers = target.node.peers if isinstance(target.node, WireGuard) else ()
    return [target.address, *(peer.host for peer in peers)] if target.detour else []


def _secrets_in(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, secret or key in _SECRET_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, secret)
    elif secret and isinstance(value, str) and value not in ("", "/", "none"):
        yield value
