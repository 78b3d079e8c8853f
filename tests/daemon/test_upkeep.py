"""The real daemon, with no listener: the end of temporary rules, and the usage history."""

import asyncio
import contextlib
import time

import pytest

from tests.control.served import SAFE_DNS
from tests.waiting import until
from turnout.api.listener import serve_control
from turnout.apps.usage import UsageStore
from turnout.config.edits import AddRule, EditRequest, SetHistory
from turnout.config.store import ConfigStore
from turnout.control.client import ControlClient
from turnout.control.messages import ExplainQuery
from turnout.core.usage import Tally, Usage
from turnout.daemon.daemon import Daemon
from turnout.router.flow import Flow

TEXT = SAFE_DNS.replace("{", "{port: false, ") + (
    "proxy: {socks_port: false, http_port: false}\n"
    "split_tunnel:\n  rules:\n    - a.example -> block\n"
)


@pytest.fixture
def path(tmp_path, monkeypatch):
    (path := tmp_path / "config.yaml").write_text(TEXT)
    monkeypatch.setenv("TURNOUT_CONFIG", str(path))
    return path


@contextlib.asynccontextmanager
async def running(path):
    daemon = Daemon(ConfigStore(path), path.parent / "state")
    await daemon.start()
    try:
        yield daemon
    finally:
        await daemon.stop(None)


async def action(daemon, name):
    return (await daemon.explain(ExplainQuery(name, resolve=False))).action


@pytest.mark.parametrize("meanwhile", ["nothing", "edited", "broken", "gone"])
def test_a_rule_ends_after_a_sleep_whatever_became_of_the_file(
    path, meanwhile, monkeypatch, caplog
):
    addition = {"edited": "    - b.example -> block\n", "broken": "[\n"}.get(meanwhile, "")

    async def main():
        async with running(path) as daemon:
            await daemon.edit(EditRequest([AddRule("a.example", "direct", seconds=3600)]))
            assert await action(daemon, "a.example") == "direct"
            path.write_text(left := path.read_text() + addition)
            if meanwhile == "gone":
                path.unlink()
            now = time.time
            monkeypatch.setattr(time, "time", lambda: now() + 3700)
            if meanwhile in ("nothing", "edited"):
                await until(lambda: path.read_text() == TEXT + addition)
            else:
                await until(lambda: "stays in the file" in caplog.text)
                assert path.read_text() == left if meanwhile == "broken" else not path.exists()
            assert await action(daemon, "a.example") == "block"
            assert await action(daemon, "b.example") == "tunnel"

    asyncio.run(main())


def test_a_rule_that_ended_while_no_daemon_ran_is_tidied_away(path):
    path.write_text(TEXT + "    - {value: b.example, until: 2001-01-01T00:00:00Z}\n")

    async def main():
        async with running(path) as daemon:
            assert await action(daemon, "b.example") == "tunnel"
            await until(lambda: path.read_text() == TEXT)

    asyncio.run(main())


def test_usage_is_counted_wiped_turned_off_and_kept(path):
    def connect(daemon, name):
        flow = Flow("socks", "tcp", ("127.0.0.1", 1), name, 443)
        flow.facts.name = name
        daemon.runtime.router.table.note(flow)

    async def main():
        async with running(path) as daemon:
            control = await serve_control(daemon, socket := path.parent / "control.sock")
            client = ControlClient(socket)
            connect(daemon, "www.one.example")
            assert (await asyncio.to_thread(client.usage)).names == {"one.example": Tally(1, 1)}
            await asyncio.to_thread(client.wipe_usage)
            connect(daemon, "two.example")
            await daemon.edit(EditRequest([SetHistory(False)]))
            connect(daemon, "three.example")
            await control.close()

    asyncio.run(main())
    assert UsageStore(path.parent / "state").read() == Usage(names={"two.example": Tally(1, 1)})
