"""wireguard-go as a child, set up through its control socket so that no key is in argv."""

import asyncio
import base64
import os
import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from turnout.core.addresses import show_endpoint
from turnout.core.errors import Failure
from turnout.core.tasks import readable
from turnout.core.text import printable
from turnout.nodes.wireguard import Peer, WireGuard
from turnout.upstream.programs import (
    START_TIMEOUT,
    Role,
    environment_for,
    find_program,
    kill,
    launcher_command,
    reap,
    until_frozen,
)
from turnout.upstream.wireguard.device import Traffic

REQUEST_TIMEOUT: Final = 30.0
LAST_WORDS_TIMEOUT: Final = 1.0
FIRST_FREE_PORT: Final = 1024
MAX_REPLY_BYTES: Final = 2**22
MAX_SHOWN_CHARACTERS: Final = 200

_LOG_PREFIX = re.compile(r"^\w+: \(\w+\) [\d/]+ [\d:]+ ")


def find_wireguard_go() -> str | None:
    return find_program("wireguard-go") or find_program("wireguard")  # the latter is Debian's


class GoDevice:
    """Must be started on the event loop's thread: the kernel kills it when that thread ends."""

    def __init__(self, program: str, link: str, control: Path) -> None:
        self._command = launcher_command("program", program, "--foreground", link)
        self._control = control
        self._running: tuple[subprocess.Popen[bytes], asyncio.Task[str]] | None = None

    async def start(self, node: WireGuard, mark: int) -> None:
        role: Role = "link-low-port" if 0 < node.listen_port < FIRST_FREE_PORT else "link"
        try:
            with _listener(self._control) as listener:
                handed = {"WG_UAPI_FD": str(listener.fileno())}
                process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[listener.fileno()],
                    cwd=os.sep,
                    env=environment_for(role, "(WG|LOG)_.*") | handed,
                    start_new_session=True,
                )
        except OSError as error:
            raise Failure(f"wireguard-go did not start: {error}") from None
        life = asyncio.create_task(_attend(process))
        self._running = process, life
        try:
            await self._ask("get=1", seconds=START_TIMEOUT)
        except Failure:
            await asyncio.wait([life], timeout=LAST_WORDS_TIMEOUT)
            if life.done():
                raise Failure(life.result()) from None
            raise
        key = _hex(node.private_key)
        await self._ask(
            "set=1", f"fwmark={mark}", f"private_key={key}", f"listen_port={node.listen_port}"
        )

    async def reset_peer(self, peer: Peer, address: str | None) -> None:
        which = f"public_key={_hex(peer.public_key)}"
        lines = [which, "remove=true", which, f"persistent_keepalive_interval={peer.keepalive}"]
        if peer.preshared_key:
            lines.append(f"preshared_key={_hex(peer.preshared_key)}")
        if address:
            lines.append(f"endpoint={show_endpoint(address, peer.port)}")
        await self._ask("set=1", *lines, *(f"allowed_ip={network}" for network in peer.allowed))

    async def set_keepalive(self, peer: Peer) -> None:
        which = f"public_key={_hex(peer.public_key)}"
        await self._ask("set=1", which, f"persistent_keepalive_interval={peer.keepalive}")

    async def traffic(self) -> dict[str, Traffic]:
        peers, key = {}, ""
        for name, value in await self._ask("get=1"):
            if name == "public_key":
                key = base64.b64encode(bytes.fromhex(value)).decode()
                peers[key] = Traffic()
            elif name == "tx_bytes":
                peers[key] = peers[key]._replace(sent=int(value))
            elif name == "rx_bytes":
                peers[key] = peers[key]._replace(received=int(value))
        return peers

    async def ended(self) -> str:
        assert self._running is not None
        process, life = self._running
        frozen = asyncio.create_task(
            until_frozen(process.pid, lambda: self._ask("get=1", seconds=None))
        )
        try:
            await asyncio.wait([life, frozen], return_when=asyncio.FIRST_COMPLETED)
            return life.result() if life.done() else f"wireguard-go is frozen: {frozen.result()}"
        finally:
            frozen.cancel()

    async def stop(self) -> None:
        if self._running is not None:
            process, life = self._running
            kill(process)
            await asyncio.wait([life])

    async def _ask(
        self, *lines: str, seconds: float | None = REQUEST_TIMEOUT
    ) -> list[tuple[str, str]]:
        try:
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_unix_connection(
                    str(self._control), limit=MAX_REPLY_BYTES
                )
                with closing(writer):
                    writer.write("\n".join([*lines, "", ""]).encode())
                    reply = await reader.readuntil(b"\n\n")
        except (OSError, EOFError, asyncio.LimitOverrunError):
            raise Failure("wireguard-go does not answer") from None
        pairs = [line.partition("=")[::2] for line in reply.decode(errors="replace").split()]
        if code := abs(int(dict(pairs).get("errno", 0))):
            raise Failure(f"wireguard-go refused a setting: {os.strerror(code).lower()}")
        return pairs


@contextmanager
def _listener(path: Path) -> Iterator[socket.socket]:
    """Made here, since the child's user cannot write that folder."""
    with suppress(FileExistsError):
        path.parent.mkdir()
        path.parent.chmod(0o755)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(str(path))
        path.chmod(0o604)  # the child must read it to watch it; only writers can connect
        listener.listen()
        yield listener


def _hex(key: str) -> str:
    return base64.b64decode(key).hex()


async def _attend(process: subprocess.Popen[bytes]) -> str:
    """Drains its output, reaps it, and says how it ended."""
    assert process.stdout is not None
    last = b""
    with process.stdout as output:
        while True:
            await readable(output.fileno())
            if not (data := os.read(output.fileno(), 65536)):
                break
            last = data.strip().rpartition(b"\n")[2] or last
    kill(process)
    status = await reap(process)
    words = printable(_LOG_PREFIX.sub("", last.decode(errors="replace"))[:MAX_SHOWN_CHARACTERS])
    cause = f"signal {-status}" if status < 0 else f"status {status}: {words}"
    return f"wireguard-go stopped ({cause})"
