"""Programs under app rules: one that goes direct, and one whose children must take a tunnel."""

import asyncio
import contextlib
import itertools
import os
import shutil
import subprocess
import sys

from soak import plan, program

PYTHON = os.path.realpath(sys.executable)


class Apps:
    def __init__(self, stage, arrivals):
        self._stage, self._findings, self._arrivals = stage, stage.findings, arrivals
        for name in (*plan.APPS.values(), plan.OTHER_APP):
            shutil.copy(PYTHON, stage.lab.folder / name)

    @contextlib.asynccontextmanager
    async def running(self, name):
        """Yields a function that gives the program a command, and returns its answer."""
        command = self._stage.lab.folder / name, "-S", program.__file__
        call = self._stage.lab.host.invocation(command, {"PYTHONHOME": sys.base_prefix})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*call.pop("args"), **call, **pipes)

        async def tell(*words):
            process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
            return (await process.stdout.readuntil()).decode().strip()

        try:
            yield tell
        finally:
            process.kill()
            await process.wait()

    async def start_children(self, tell, route="wireguard"):
        """Has a program start a child and an orphan in each family. Returns what they send."""
        payloads = []
        for kind, address in itertools.product(("child", "orphan"), plan.BY_TUNNELLED_APP):
            payloads.append(payload := self._arrivals.new_payload(f"an app's {kind}", route))
            await tell("spawn", kind, PYTHON, address, plan.ARRIVAL_PORT, payload.decode())
            self._findings.counts["children of an app"] += 1
        return payloads

    async def routes_of(self, payloads):
        arriving = (self._arrivals.route_of(each, program.CHILD_SECONDS) for each in payloads)
        return set(await asyncio.gather(*arriving))
