"""Starts real programs that connect to a loopback port, and asks who owns their sockets."""

import asyncio
import os
import shlex
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import uvloop

from tests.lab.machine import need
from turnout.apps.owners.lookup import Owners


class Bench:
    def __init__(self, folder):
        need("socat")
        self.folder = folder
        self.apps = []
        self.owners = Owners(lambda uids: list(self.apps))
        self.server = socket.create_server(("127.0.0.1", 0))
        self.server.setblocking(False)
        self.address = self.server.getsockname()
        self.arguments = ["-u", f"TCP:127.0.0.1:{self.address[1]}", "OPEN:/dev/null"]
        self.connect = shlex.join(["socat", *self.arguments])
        self.python = f"import socket; s = socket.create_connection({self.address}); s.recv(1)\n"
        self._children = []
        self._accepted = []

    def copy(self, program, name):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(need(program), str(path))

    def script(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return str(path)

    def start(self, *command, **options):
        child = subprocess.Popen(command, start_new_session=True, **options)
        self._children.append(child)
        return child

    async def accept(self):
        accepting = asyncio.get_running_loop().sock_accept(self.server)
        connection, peer = await asyncio.wait_for(accepting, 20)
        self._accepted.append(connection)
        return peer

    async def owner_at(self, peer):
        return await self.owners.search("tcp", peer, self.address)

    async def next_keys(self):
        return (await self.owner_at(await self.accept())).keys

    async def keys(self, *command, **options):
        self.start(*command, **options)
        return await self.next_keys()

    def hang_up(self):
        while self._accepted:
            self._accepted.pop().close()

    def close(self):
        self.owners.close()
        self.hang_up()
        self.server.close()
        for child in self._children:
            if child.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            child.communicate()


def on_bench(test):
    """Turns `async def test(bench)` into a plain test."""

    def run(tmp_path):
        async def main():
            bench = Bench(tmp_path)
            try:
                await test(bench)
            finally:
                bench.close()

        uvloop.run(main())

    return run
