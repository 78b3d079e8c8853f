"""The real daemon and commands, without the parts that Windows lacks."""

import http.client
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import dns.message
import dns.query
import dns.rrset
import psutil
import pytest

from tests.xray_server import NAME, xray_server

POINTER = "export sing-box --platform windows"


def free_ports():
    """Ports below the ephemeral range, which no other test's socket is given meanwhile."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


class Program:
    def __init__(self, folder, kind, **variables):
        self.command = [sys.executable, str(Path(__file__).with_name("stripped.py")), kind]
        self.config = folder / "config.yaml"
        self.endpoint = folder / "state" / "control" / "endpoint.json"
        places = {"TURNOUT_CONFIG": str(self.config), "TURNOUT_STATE": str(folder / "state")}
        self.environment = os.environ | places | variables
        self.socks, self.http, self.dns = islice(free_ports(), 3)

    def configure(self, more, direct="127.0.0.1:9"):
        self.config.write_text(
            f"proxy: {{socks_port: {self.socks}, http_port: {self.http}}}\n"
            f"dns: {{port: {self.dns}, direct: ['{direct}'], tunnel: ['127.0.0.1:9']}}\n{more}\n"
        )

    def __call__(self, *words, status=0):
        done = subprocess.run(
            [*self.command, *words], env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    @contextmanager
    def running(self):
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*self.command, "run"], env=self.environment, **piped) as daemon:
            try:
                output = ""
                while "ready" not in output:
                    output += (line := daemon.stdout.readline())
                    assert line, output
                yield daemon
            finally:
                daemon.kill()
                print(output := output + daemon.stdout.read())
            assert "Traceback" not in output

    def api_status(self, headers):
        port = json.loads(self.endpoint.read_text())["port"]
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("GET", "/v1/status", headers=headers)
            return connection.getresponse().status


@pytest.fixture
def site():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"hello")

    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def resolver():
    def serve():
        with suppress(OSError):
            while True:
                wire, peer = server.recvfrom(512)
                reply = dns.message.make_response(dns.message.from_wire(wire))
                if (question := reply.question[0]).rdtype == 1:
                    reply.answer = [dns.rrset.from_text(question.name, 60, "IN", "A", "127.0.0.1")]
                server.sendto(reply.to_wire(), peer)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


def fetches(proxy, url, *client):
    command = [*(client or ["curl"]), "-sf", "-m", "10", "--noproxy", "", "-x", proxy, url]
    return subprocess.run(command, capture_output=True).stdout == b"hello"


def test_every_portable_module_imports(tmp_path):
    imported = Program(tmp_path, "win32")("imports").split()
    assert {"turnout.daemon.main", "turnout.ext.classifier", "turnout.service.down"} <= {*imported}


def test_a_day_on_windows(tmp_path, site, resolver):
    turnout = Program(tmp_path, "win32", ADAPTER_DNS=resolver)
    game = shutil.copy(shutil.which("curl"), tmp_path / "Game.EXE")
    launcher = shutil.copy(shutil.which("timeout"), tmp_path / "launcher.exe")
    rules = "['app:game.exe -> block', 'app:launcher -> block', 'tunnelled.test']"
    socks, web = f"socks5h://127.0.0.1:{turnout.socks}", f"http://127.0.0.1:{turnout.http}"
    url = f"http://site.test:{site}/"
    (tmp_path / "server").mkdir()
    with xray_server(tmp_path / "server") as links:
        link = next(each for each in links.values() if each.startswith("ss://"))
        nodes = f"nodes: {{home: '{link.replace(NAME, '127.0.0.1')}'}}"
        turnout.configure(f"{nodes}\nsplit_tunnel: {{mode: inclusive, rules: {rules}}}", "system")
        with turnout.running() as daemon:
            assert fetches(socks, url) and fetches(web, url)
            assert not fetches(socks, url, game) and not fetches(web, url, game)
            assert not fetches(socks, url, launcher, "20", "curl")
            turnout("st", "remove", "app:launcher -> block")
            assert fetches(socks, url, launcher, "20", "curl")

            turnout("st", "add", "app:game -> tunnel", "--before", "1")
            assert fetches(socks, url, game)
            assert "home" in turnout("log")
            turnout("st", "remove", "app:game -> tunnel")
            turnout("st", "remove", "app:game.exe -> block")
            for ask in (dns.query.udp, dns.query.tcp):
                query = dns.message.make_query("other.test", "A")
                assert ask(query, "127.0.0.1", 5, turnout.dns).answer[0][0].address == "127.0.0.1"

            with ExitStack() as crowd:  # more than one select() takes
                for _ in range(200):
                    for port in (turnout.socks, turnout.http, turnout.dns):
                        crowd.enter_context(socket.create_connection(("127.0.0.1", port)))
                assert json.loads(turnout("status", "--json"))

            assert POINTER in turnout("gateway", "on", "--revert-after", "5s", status=2)
            turnout.config.write_text(turnout.config.read_text() + "kill_switch: on\n")
            assert POINTER in turnout("reload", status=2)
            assert fetches(socks, url)

            engines = psutil.Process(daemon.pid).children()
            assert "Stopped" in turnout("down")
            assert daemon.wait(10) == 0
            assert engines and not any(engine.is_running() for engine in engines)
    assert not turnout.endpoint.exists()


@pytest.mark.parametrize("kind", ["linux", "win32"])
def test_the_token_admits_and_ctrl_c_stops(tmp_path, site, kind):
    turnout = Program(tmp_path, kind)
    turnout.configure("")
    with turnout.running() as daemon:
        assert fetches(f"socks5://127.0.0.1:{turnout.socks}", f"http://127.0.0.1:{site}/")
        stale = json.loads(turnout.endpoint.read_text())
        assert turnout.endpoint.parent.stat().st_mode & 0o077 == 0
        assert turnout.api_status({"Authorization": f"Bearer {stale['token']}"}) == 200
        for wrong in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer \xe9"}):
            assert turnout.api_status(wrong) == 403
        assert stale["token"] not in turnout("status", "--json")
        daemon.send_signal(signal.SIGINT)
        assert daemon.wait(10) == 0
    assert not turnout.endpoint.exists()

    with socket.create_server(("127.0.0.1", 0)) as stranger:  # has a crashed daemon's port
        turnout.endpoint.write_text(json.dumps(stale | {"port": stranger.getsockname()[1]}))
        assert "not running" in turnout("reload", status=1)
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


@pytest.mark.parametrize(
    ("setting", "command"),
    [("gateway: {enabled: true}", "gateway"), ("kill_switch: lockdown", "kill-switch")],
)
def test_the_gateway_and_kill_switch_are_refused(tmp_path, setting, command):
    turnout = Program(tmp_path, "win32")
    turnout.configure(setting)
    for words in ("check", "run"):
        refusal = turnout(words, status=2)
        assert POINTER in refusal and "config.yaml:3" in refusal
    turnout(command, "off")
    before = turnout.config.read_text()
    assert POINTER in turnout(command, "on", status=2)
    assert turnout.config.read_text() == before
