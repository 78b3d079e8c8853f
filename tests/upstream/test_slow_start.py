"""A child that is slow to start is waited for, and what it may call does not keep it from it."""

import asyncio
import contextlib
import ctypes
import os
import platform
import struct
import subprocess
import sys

import pytest
import uvloop

from tests.lab.machine import ENVIRONMENT
from tests.upstream.peers import LOCAL, echoes, refusal_of, tcp_server, upstreams
from tests.waiting import until
from turnout.upstream.engine import child as engine_child
from turnout.upstream.engine import supervisor
from turnout.upstream.engine.xray_child import XRAY, find_xray

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")


@pytest.fixture
def held_back(tmp_path, monkeypatch):
    """Each engine notes its start in `starts`, and goes on only once `go` exists."""
    go, starts, start = tmp_path / "go", tmp_path / "starts", subprocess.Popen
    script = f'echo >>{starts}; until [ -e {go} ]; do sleep 0.05; done; exec "$@"'

    def start_held_back(command, **options):
        is_engine = options.get("stdin") == subprocess.PIPE
        return start(["sh", "-c", script, "sh", *command] if is_engine else command, **options)

    monkeypatch.setattr(subprocess, "Popen", start_held_back)
    monkeypatch.setattr(supervisor, "SLOW_START", 0.1)
    return go, starts


def test_a_slow_engine_is_reported_and_not_killed(links, held_back):
    go, starts = held_back

    async def scenario():
        async with upstreams({"home": links["trojan"]}) as manager, tcp_server() as port:
            assert "still starting" in manager.problem("home")
            refused = await refusal_of(manager.dialer("home").connect([LOCAL], port))
            assert "still starting" in str(refused)
            await asyncio.sleep(0.3)
            go.touch()
            await until(lambda: manager.problem("home") is None)
            assert await echoes(manager.dialer("home"), LOCAL, port)

    uvloop.run(scenario())
    assert starts.read_text() == "\n"


def test_a_hung_engine_is_started_again(links, held_back, monkeypatch):
    go, starts = held_back
    monkeypatch.setattr(engine_child, "START_TIMEOUT", 0.3)

    async def scenario():
        async with upstreams({"home": links["trojan"]}) as manager:
            await until(lambda: starts.exists() and len(starts.read_text()) > 1)
            monkeypatch.setattr(engine_child, "START_TIMEOUT", 60)
            go.touch()
            await until(lambda: manager.problem("home") is None)

    uvloop.run(scenario())


def refuse_mincore():
    """A seccomp filter like systemd's, for this one system call."""
    mincore = {"x86_64": 27, "aarch64": 232}[platform.machine()]
    steps = (0x20, 0, 0, 0), (0x15, 0, 1, mincore), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # no new privileges
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for the change of user")
def test_the_bindings_start_where_they_cannot_guess_the_page_size():
    for _ in range(5):  # a wrong guess ended most starts, but not all
        with (
            subprocess.Popen(
                find_xray(),
                env=ENVIRONMENT | {"TURNOUT_ROLE": "plain"},
                preexec_fn=refuse_mincore,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as child,
            contextlib.ExitStack() as exits,
        ):
            exits.callback(child.kill)
            child.stdin.write(b"{}")
            child.stdin.close()
            assert any(XRAY.ready.search(line.decode()) for line in child.stdout)
