"""Runs the daemon as a service manager would: whenever it ends, it is started again."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from tests.lab.program import PROGRAM

POLL_SECONDS = 0.02
FAILED_START_SECONDS = 0.3
ENGINE, WIREGUARD = b"bindings|stdin:", b"--foreground"  # in their command lines
_CRASH = re.compile(r"Traceback|never retrieved|Fatal Python error|Exception ignored")


class Service:
    def __init__(self, machine, env, log, findings):
        self._machine, self._env, self._log, self._findings = machine, env, log, findings
        log.write_text("")
        self._read = self._start_of_life = 0
        self._killed = False
        self._keeping = None
        self.process = None
        self.holds = 0  # while above zero, a daemon that has ended stays away
        self.excuses = 0  # while above zero, a start may fail
        self._excused = False

    def start(self):
        self._spawn()
        self._keeping = asyncio.create_task(self._keep())

    def let_go(self):
        """The daemon is no longer started again."""
        self._keeping.cancel()

    @property
    def is_ready(self):
        return self.process.poll() is None and self._got_ready()

    async def ready(self):
        while not self.is_ready:
            await asyncio.sleep(POLL_SECONDS)

    def kill(self):
        self._killed = True
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def has_logged(self, words):
        """Since it last started."""
        return words in self._text_from(self._start_of_life)

    async def restarted(self):
        """Waits for a process, which may be far from ready."""
        while self.process.poll() is not None:
            await asyncio.sleep(POLL_SECONDS)

    def children(self, pattern=b""):
        """The daemon's children whose command line matches."""
        found = []
        for pid in self._machine.pids():
            with contextlib.suppress(OSError):
                is_child = f"PPid:\t{self.process.pid}\n" in Path(f"/proc/{pid}/status").read_text()
                if is_child and re.search(pattern, Path(f"/proc/{pid}/cmdline").read_bytes()):
                    found.append(pid)
        return found

    async def kill_child(self, pattern):
        while not (pids := self.children(pattern)):
            await asyncio.sleep(POLL_SECONDS)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def check_log(self):
        text = self._text_from(self._read)
        self._read += len(text)
        if found := _CRASH.search(text := text.decode(errors="replace")):
            self._findings.add("traceback", text[max(0, found.start() - 200) :][:3000])

    def _got_ready(self):
        return self.has_logged(b"is ready")

    def _text_from(self, offset):
        with self._log.open("rb") as file:
            file.seek(offset)
            return file.read()

    def _spawn(self):
        self._start_of_life, self._killed = self._log.stat().st_size, False
        self._excused = self.excuses > 0
        with self._log.open("ab") as sink:
            self.process = subprocess.Popen(
                **self._machine.invocation([PROGRAM, "run"], self._env),
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                process_group=0,
            )

    async def _keep(self):
        while True:
            while self.process.poll() is None:
                self._excused |= self.excuses > 0
                await asyncio.sleep(POLL_SECONDS)
            if not self._killed:
                if self._got_ready() or not (self._excused or self.excuses):
                    words = self._text_from(self._start_of_life)[-300:]
                    self._findings.add("exit", f"status {self.process.returncode}: {words}")
                await asyncio.sleep(FAILED_START_SECONDS)
            while self.holds:
                await asyncio.sleep(POLL_SECONDS)
            self._findings.counts["restarts"] += 1
            self._spawn()
