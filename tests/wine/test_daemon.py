"""The installed wheel on Windows Python, from `run` to `down`."""

import http.client
import json
import socket
import threading
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import dns.message
import dns.query
import dns.rrset
import pytest
import yaml

from tests.ui.web.browser import Browser, button, card
from tests.waiting import eventually
from tests.wine.windows import PYTHON, TIMEOUT
from tests.xray_server import NAME, USER_ID, xray_server

FETCH = f"Z:{Path(__file__).with_name('fetch.py')}"
POINTER = "export sing-box --platform windows"
# The Xray server takes site.test for 127.0.0.1, so the address reached tells the route.
DIRECT_ADDRESS = "127.0.0.2"
RESOLVERS = "dns: {direct: ['127.0.0.1:5300'], tunnel: ['127.0.0.1:9']}"


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        is_direct = self.connection.getsockname()[0] == DIRECT_ADDRESS
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"direct" if is_direct else b"tunnel")


def answer_queries(server):
    with suppress(OSError):
        while True:
            wire, peer = server.recvfrom(4096)
            reply = dns.message.make_response(dns.message.from_wire(wire))
            if (question := reply.question[0]).rdtype == 1:
                address = "127.0.0.1" if str(question.name) == f"{NAME}." else DIRECT_ADDRESS
                reply.answer = [dns.rrset.from_text(question.name, 60, "IN", "A", address)]
            server.sendto(reply.to_wire(), peer)


@pytest.fixture
def internet(windows):
    """A site on port 80, and the direct resolver."""
    resolver = windows.machine.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.settimeout(None)
    resolver.bind(("127.0.0.1", 5300))
    threading.Thread(target=answer_queries, args=(resolver,), daemon=True).start()
    with windows.machine.entered():
        site = ThreadingHTTPServer(("0.0.0.0", 80), Site)
    with site:
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        yield
        site.shutdown()


@pytest.fixture
def links(windows, tmp_path):
    with ExitStack() as exits:
        with windows.machine.entered():
            started = exits.enter_context(xray_server(tmp_path))
        yield started


def route(windows, *program):
    """How a program's request for site.test goes, which must be the same by both ports."""
    by_http, by_socks = windows.run(*(program or [PYTHON]), "-S", FETCH, "site.test").split()
    assert by_http == by_socks
    return by_http


def look_up(windows, name, ask):
    with windows.machine.entered():
        reply = ask(dns.message.make_query(name, "A"), "127.0.0.1", TIMEOUT, 1053)
    return [record.address for records in reply.answer for record in records]


def api_status(windows, headers):
    port = json.loads((windows.state / "control/endpoint.json").read_text())["port"]
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    with windows.machine.entered(), closing(connection):
        connection.request("GET", "/v1/status", headers=headers)
        return connection.getresponse().status


def engines(windows):
    """The daemon's children that run Xray. Wine's processes are Linux's too."""
    found = set()
    for pid in windows.machine.pids() - {windows.process.pid}:
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().startswith("python.exe"):
                found.add(pid)
    return found


def test_a_day_on_windows(windows, internet, links):
    game, launcher = windows.add_program("Game.exe"), windows.add_program("launcher.exe")
    launched = launcher, "-Sc", "import subprocess, sys; subprocess.run(sys.argv[1:])", PYTHON
    rules = ["app:game.exe -> block", "app:launcher -> block", "ads.test -> block"]
    windows.configure(f"{RESOLVERS}\nsplit_tunnel: {{mode: inclusive, rules: {rules}}}")
    windows.start()
    assert route(windows) == "direct"
    assert route(windows, game) == route(windows, *launched) == "refused"
    for ask in (dns.query.udp, dns.query.tcp):
        assert look_up(windows, "site.test", ask) == [DIRECT_ADDRESS]
        assert DIRECT_ADDRESS not in look_up(windows, "ads.test", ask)

    windows.turnout("st", "add", "app:Game.exe site.test -> tunnel", "--before", "1")
    assert route(windows, game) == "refused"  # there is no node yet
    windows.turnout("node", "add", "home", links["reality-vision"])
    eventually(
        lambda: windows.run(game, "-S", FETCH, "site.test").split() == ["tunnel"] * 2,
        "the node carries the game",
        timeout=TIMEOUT,
    )
    assert route(windows) == "direct"
    assert "home" in windows.turnout("log")

    with ExitStack() as crowd, windows.machine.entered():  # more than one select() takes
        for port in (1080, 8080, 1053) * 200:
            crowd.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert route(windows) == "direct"

    assert POINTER in windows.turnout("gateway", "on", "--revert-after", "5s", status=2)
    windows.config.write_text(windows.config.read_text() + "kill_switch: on\n")
    assert POINTER in windows.turnout("reload", status=2)
    assert route(windows, game) == "tunnel"

    assert engines(windows)
    assert "Stopped" in windows.turnout("down")
    assert windows.process.wait(TIMEOUT) == 0
    eventually(lambda: not engines(windows), "the engine has ended", timeout=TIMEOUT)
    assert not (windows.state / "control/endpoint.json").exists()

    assert POINTER in windows.turnout("run", status=2)
    windows.turnout("kill-switch", "off")
    before = windows.config.read_text()
    assert POINTER in windows.turnout("kill-switch", "on", status=2)
    assert windows.config.read_text() == before


def test_an_encrypted_config_outlives_a_forced_kill(windows, internet, links):
    windows.configure(f"{RESOLVERS}\nnodes: {{home: '{links['vless']}'}}")
    windows.start()
    eventually(lambda: engines(windows), "the engine runs", timeout=TIMEOUT)
    endpoint = windows.state / "control/endpoint.json"
    stale = json.loads(endpoint.read_text())
    token = {"Authorization": f"Bearer {stale['token']}"}
    assert api_status(windows, token) == 200
    for wrong in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer \xe9"}):
        assert api_status(windows, wrong) == 403
    assert stale["token"] not in windows.turnout("status", "--json")

    windows.turnout("config", "encrypt")  # the key goes to the Credential Manager
    assert USER_ID.encode() not in windows.config.read_bytes()
    windows.turnout("st", "add", "site.test -> direct")
    windows.kill()
    eventually(lambda: not engines(windows), "the job has ended the engine", timeout=TIMEOUT)

    stranger = windows.machine.socket(socket.AF_INET)
    stranger.bind(("127.0.0.1", 5400))
    stranger.listen()
    stranger.setblocking(False)
    endpoint.write_text(json.dumps(stale | {"port": 5400}))  # as if it had the dead daemon's port
    assert "not running" in windows.turnout("reload", status=1)
    with pytest.raises(BlockingIOError):
        stranger.accept()
    windows.turnout("down")

    windows.start()
    assert api_status(windows, token) == 403
    assert route(windows) == "direct"
    windows.turnout("config", "decrypt")
    assert yaml.safe_load(windows.config.read_text())["nodes"] == {"home": links["vless"]}


def test_the_web_app_changes_a_route(windows, internet, tmp_path):
    from playwright.sync_api import sync_playwright

    windows.configure(f"{RESOLVERS}\nsplit_tunnel: {{mode: inclusive}}")
    windows.start()
    assert route(windows) == "direct"
    place = SimpleNamespace(folder=tmp_path, host=windows.machine)
    with sync_playwright() as driver, closing(Browser(driver, place, windows.turnout)) as browser:
        page = browser.open("rules")
        page.set_default_timeout(TIMEOUT * 1000)
        page.get_by_label("Site, address or condition").fill("site.test -> block")
        button(card(page, "Add a rule"), "Add rule").click()
        eventually(lambda: "site.test" in windows.config.read_text(), timeout=TIMEOUT)
        assert route(windows) == "refused"
        assert not browser.log_throttle
