import json
import signal
import subprocess
import time

import pytest

from turnout.control.messages import FlowInfo

HOSTILE = "[red]\x1b[2J\x9b\nforged"


@pytest.mark.parametrize("command", ["status", "flows", "log", "reload"])
def test_without_a_daemon(cli, command):
    done = cli(command, status=1)
    assert "not running" in done.stderr
    assert done.stdout == ""


def test_status_and_reload(cli):
    with cli.daemon():
        assert "socks on [::1]:1080" in cli("status").stdout
        cli.configure("a.example")
        cli("reload")
        cli.configure("10.0.0.0/33")
        assert f"{cli.config}:4: " in cli("reload", status=2).stderr
        assert cli.json("status")["rules"] == 1


def test_outside_text_stays_text(cli):
    flow = FlowInfo(
        id=1,
        started=time.time(),
        ingress="socks",
        transport="tcp",
        client="127.0.0.1:5",
        name=HOSTILE,
        address=None,
        port=443,
        action="tunnel",
        node="home",
        rule=None,
        carrier="relay",
        sent=1500,
        received=0,
    )
    with cli.daemon() as daemon:
        daemon.open_flows.append(flow)
        daemon.record("older")
        daemon.record(HOSTILE)
        _, row = cli("flows").stdout.splitlines()
        (entry,) = cli("log", "-n", "1").stdout.splitlines()
        assert cli.json("flows")[0]["name"] == HOSTILE
    assert "tunnel (home)" in row
    assert "1.5 kB" in row
    assert entry.endswith(r"[red]\x1b[2J\x9b\nforged")


def test_follow_prints_new_entries_until_interrupted(cli):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with cli.daemon() as daemon:
        daemon.record("old")
        with cli.start("log", "--follow", "--json", **pipes) as process:
            try:
                assert json.loads(process.stdout.readline())["message"] == "old"
                daemon.record("new")
                assert json.loads(process.stdout.readline())["message"] == "new"
                process.send_signal(signal.SIGINT)
                assert process.communicate(timeout=30) == (b"", b"")
            finally:
                process.kill()
    assert process.returncode == 130
