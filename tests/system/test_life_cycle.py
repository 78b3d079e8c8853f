"""Starting, stopping and crashing."""

import os
import pty
import signal
import subprocess
import termios

import pytest

from tests.lab.clients import REFUSED, SocksClient, route_of
from tests.lab.machine import TIMEOUT, need
from tests.lab.program import PROGRAM
from tests.waiting import eventually


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_clean_stop_puts_the_system_back(turnout, lab, how):
    site, before = lab.site(), lab.host.state()
    client = turnout.serve("gateway")
    assert route_of(client.connect(site.v4)) == client.datagrams().route(site.v6) == "xray"
    assert lab.host.state() != before
    assert turnout.stop(how) == 0
    assert lab.host.state() == before
    assert not lab.host.pids()
    assert [client.route(address) for address in site.addresses] == ["direct", "direct"]


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_the_engine_dies_with_the_daemon_which_can_start_again(turnout, lab, ingress):
    site, before = lab.site(), lab.host.state()
    client = turnout.serve(ingress)
    assert client.route(site.v4) == "xray" and turnout.children()
    turnout.kill()
    eventually(lambda: not lab.host.pids(), "the engine has gone")
    turnout.start()
    assert client.route(site.v4) == "xray"
    assert turnout.stop() == 0
    assert lab.host.state() == before


def test_a_killed_engine_is_restarted_and_nothing_leaks_meanwhile(turnout, lab):
    site = lab.site()
    client = turnout.serve("gateway")
    assert client.route(site.v4) == "xray"
    (engine,) = turnout.children()
    with turnout.frozen():
        os.kill(engine, signal.SIGKILL)
        eventually(lambda: engine not in turnout.children(), "the engine has gone")
    eventually(lambda: client.route(site.v4) != REFUSED, "the tunnel is back")
    assert client.route(site.v4) == "xray"
    assert not lab.wire.to(site.v4)


def test_the_first_run_writes_a_config_that_a_node_and_a_rule_make_useful(turnout, lab):
    work, news = lab.site(), lab.site("news.example")
    del turnout.env["TURNOUT_CONFIG"]
    turnout.start()
    (config,) = (lab.folder / ".config").rglob("*.yaml")
    assert config.read_text().startswith("#") and config.stat().st_mode & 0o777 == 0o600
    eventually(lambda: "turnout node add" in turnout.output, "it says what to try next")
    status = turnout.status()
    assert (status["mode"], status["rules"]) == ("inclusive", 0)
    page = lab.host.run(need("curl"), "-sS", "-x", "socks5h://127.0.0.1:1080", news.name)
    assert page.split()[-1] in news.addresses

    turnout("node", "add", "home", lab.xray.link)
    turnout("st", "add", work.v4)
    client = SocksClient(lab.host)
    assert [client.route(work.v4), client.route(news.v4)] == ["xray", "direct"]


def test_a_paused_terminal_stops_no_traffic(turnout, lab):
    turnout.configure(nodes=["socks"])
    screen, terminal = pty.openpty()
    invocation = lab.host.invocation([PROGRAM, "run"], turnout.env)
    with (
        open(screen) as shown,
        open(terminal, "w") as output,
        subprocess.Popen(**invocation, stdout=output, stderr=output) as daemon,
    ):
        try:
            assert any("ready" in line for line in shown)
            termios.tcflow(terminal, termios.TCOOFF)
            turnout.config.write_text("misspelt: 1")
            daemon.send_signal(signal.SIGHUP)
            eventually(lambda: "not reloaded" in turnout("log"), "nothing was logged")
            assert SocksClient(lab.host).route(lab.site().v4) == "socks"
            termios.tcflow(terminal, termios.TCOON)
            assert any("not reloaded" in line for line in shown)
            daemon.terminate()
            assert daemon.wait(TIMEOUT) == 0
        finally:
            daemon.kill()
