"""A frozen child is restarted, and one that is only slow is left alone."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest
import uvloop

from tests.upstream.peers import LOCAL, echoes, tcp_server, upstreams
from tests.waiting import until
from turnout.upstream import programs
from turnout.upstream.system import cpu_use

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")

SPIN = "while :; do :; done"


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(programs, "PING_INTERVAL", 0.01)
    monkeypatch.setattr(programs, "SAMPLE_INTERVAL", 0.02)


@contextlib.contextmanager
def shell(script):
    with subprocess.Popen(["sh", "-c", script], start_new_session=True) as child:
        try:
            yield child.pid
        finally:
            os.killpg(child.pid, signal.SIGKILL)


def child_of(manager):
    dialer = manager.dialer("home")
    return manager._pool[dialer.engine].child_for(dialer.target)


def test_a_stopped_engine_is_restarted(links, caplog):
    async def scenario():
        async with upstreams({"home": links["trojan"]}) as manager, tcp_server() as port:
            frozen = child_of(manager)
            os.killpg(frozen.pid, signal.SIGSTOP)
            await until(lambda: child_of(manager) not in (None, frozen))
            assert await echoes(manager.dialer("home"), LOCAL, port)

    uvloop.run(scenario())
    assert "is frozen: it neither runs nor answers" in caplog.text
    assert "(it was frozen); restarting it" in caplog.text


@pytest.mark.parametrize(("script", "symptom"), [("sleep 600", "neither runs"), (SPIN, "the CPU")])
def test_a_hung_child_is_noticed(monkeypatch, script, symptom):
    monkeypatch.setattr(programs, "MAX_CPU_SECONDS", 0.1)
    with shell(script) as pid:
        assert symptom in uvloop.run(programs.until_frozen(pid, asyncio.Event().wait))


@pytest.mark.parametrize("script", [SPIN, f"({SPIN}) & wait"], ids=["itself", "wrapped"])
def test_a_child_that_is_short_of_cpu_is_waited_for(monkeypatch, script):
    samples = []

    def starved(pid):
        samples.append(use := cpu_use(pid))
        return 0.0, use[1]

    async def scenario(pid):
        watching = asyncio.create_task(programs.until_frozen(pid, asyncio.Event().wait))
        await until(lambda: watching.done() or len(samples) > 3 * programs.MAX_IDLE_SAMPLES)
        assert watching.cancel()

    monkeypatch.setattr(programs, "cpu_use", starved)
    with shell(script) as pid:
        uvloop.run(scenario(pid))
