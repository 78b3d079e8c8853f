"""The web listener of a real daemon, over real loopback sockets."""

import http.client
import json
import os
import socket
import struct
import time
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.daemon.threaded import NO_PORTS, QUIET, ThreadedDaemon
from turnout.api import web_sessions, web_site
from turnout.apps.discovery.scan import rights_of
from turnout.control import loopback, routes
from turnout.core.errors import Failure

ALICE, BOB = 61001, 61002
WITH_USERS = NO_PORTS + f"control: {{users: ['{ALICE}', '{BOB}']}}\n"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def served(tmp_path, monkeypatch):
    (static := tmp_path / "static/views").mkdir(parents=True)
    (static.parent / "index.html").write_text("<p>page")
    (static / "apps.js").write_text("export {}")
    monkeypatch.setattr(web_site, "STATIC_ROOT", static.parent)
    with ThreadedDaemon(tmp_path, monkeypatch) as threaded:
        yield threaded


class Browser:
    def __init__(self, url, uid=None):
        parts = urlsplit(url)
        self.port, self.ticket = parts.port, parts.fragment.removeprefix("ticket=")
        self.uid, self.token = uid, None

    def send(self, path, body=None, **headers):
        with rights_of(self.uid):  # a socket belongs to whoever made it
            own = socket.socket()
        with closing(connection := http.client.HTTPConnection("127.0.0.1", self.port)):
            connection.sock = own
            own.settimeout(20)
            own.connect(("127.0.0.1", self.port))
            named = {"Authorization": f"Bearer {self.token}"} if self.token else {}
            named |= {name.replace("_", "-"): value for name, value in headers.items()}
            method = named.pop("method", "GET" if body is None else "POST")
            connection.request(method, path, None if body is None else json.dumps(body), named)
            reply = connection.getresponse()
            reply.body = reply.read()
            return reply

    def status(self, path="/v1/outline", body=None, **headers):
        return self.send(path, body, **headers).status

    def sign_in(self):
        reply = self.send("/v1/web/session", {"ticket": self.ticket})
        assert reply.status == 200, reply.body
        self.token = json.loads(reply.body)["token"]
        return self

    def stream(self):
        with rights_of(self.uid):
            own = socket.socket()
        own.settimeout(20)
        own.connect(("127.0.0.1", self.port))
        head = f"Host: 127.0.0.1:{self.port}\r\nAuthorization: Bearer {self.token}"
        own.sendall(f"GET /v1/events HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert own.recv(12) == b"HTTP/1.1 200"
        return own


def invited(served):
    return Browser(served.client.call(routes.WEB).url)


def invited_as(served, asker, holder=None):
    return Browser(served.on_loop(served.daemon.web.link, asker).url, holder or asker)


def closes(port):
    for _ in range(500):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return True
        time.sleep(0.01)
    return False


def ends(stream):
    deadline = time.monotonic() + 10
    with stream:
        try:
            while stream.recv(65536):
                if time.monotonic() > deadline:
                    return False
        except ConnectionResetError:
            pass
    return True


def later(monkeypatch, seconds):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + seconds)


def test_a_ticket_signs_one_browser_in_once(served):
    url = served.start(NO_PORTS).client.call(routes.WEB).url
    assert url.startswith("http://127.0.0.1:")
    browser = Browser(url)
    assert browser.status() == browser.status("/v1/no-such-route") == 401
    assert browser.status(Authorization=f"Bearer {browser.ticket}") == 401
    assert browser.status("/v1/web/session", {"ticket": "guess"}) == 403
    reply = browser.sign_in().send("/v1/outline")
    assert reply.status == 200 and reply.headers["Cache-Control"] == "no-store"
    assert not [name for name in reply.headers if name.lower().startswith(("access-c", "set-c"))]
    assert Browser(url).status("/v1/web/session", {"ticket": browser.ticket}) == 403
    assert browser.status(Authorization="Bearer wrong\xe9") == 401
    stored = served.state / "web-sessions.json"
    assert browser.token not in stored.read_text() and stored.stat().st_mode & 0o077 == 0
    of_the_file = ("config", "config/check", "config/unsaved", "doctor", "encrypt/key", "decrypt")
    for path in (f"/v1/{name}" for name in ("web", "exec", "portal", *of_the_file)):
        assert browser.status(path, {}) == 403


def test_other_sites_are_refused_even_with_the_token(served):
    browser = invited(served.start(NO_PORTS)).sign_in()
    own = f"http://127.0.0.1:{browser.port}"
    assert browser.status(Origin=own, Sec_Fetch_Site="same-origin") == 200
    for headers in (
        {"Host": f"rebound.example:{browser.port}"},
        {"Host": "127.0.0.1"},
        {"Origin": "https://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": own + ".site.example"},
        {"Origin": "null"},
        {"Origin": "https://site.example", "method": "OPTIONS"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
        {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "iframe"},
    ):
        assert browser.status(**headers) == browser.status("/", **headers) == 403, headers
    following_a_link = {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}
    assert browser.status("/", **following_a_link) == 200
    assert browser.status(**following_a_link) == 403


def test_only_a_signed_in_browser_may_send_a_large_body(served):
    browser = invited(served.start(NO_PORTS))
    assert browser.status("/v1/web/session", {"ticket": browser.ticket, "x": "x" * 99_999}) == 403
    edits = [{"op": "ClearRules"}] * 5000
    assert browser.sign_in().status("/v1/edit", {"edits": edits, "revision": "old"}) == 409


def test_the_files_need_no_token_and_nothing_else_is_served(served):
    browser = invited(served.start(NO_PORTS))
    page = browser.send("/")
    assert (page.body, page.headers["Content-Type"]) == (b"<p>page", "text/html; charset=utf-8")
    assert page.headers["X-Content-Type-Options"] == "nosniff"
    for part in ("default-src 'self'", "frame-ancestors 'none'"):
        assert part in page.headers["Content-Security-Policy"]
    assert browser.send("/views/apps.js?x").headers["Content-Type"].startswith("text/javascript")
    (web_site.STATIC_ROOT / "link.js").symlink_to(served.config)
    for path in (
        *("/../config.yaml", "/%2e%2e/config.yaml", "/views/..%2f..%2fconfig.yaml"),
        *(f"/{served.config}", "/..\\config.yaml", "/views", "/%00", "/link.js", "/" + "x" * 999),
    ):
        assert browser.status(path) == 404, path
    assert browser.status("/", {}) == 405


def test_a_session_and_its_port_outlast_a_restart(served):
    browser = invited(served.start(NO_PORTS)).sign_in()
    served.stop()
    assert closes(browser.port)
    served.start()
    assert browser.status() == 200
    assert invited(served).port == browser.port


def test_sessions_are_dropped_when_their_port_was_taken(served, caplog):
    old = invited(served.start(NO_PORTS)).sign_in()
    served.stop()
    with socket.create_server(("127.0.0.1", old.port)):
        new = invited(served.start())
    assert "signed out" in caplog.text and new.port != old.port
    assert new.status(Authorization=f"Bearer {old.token}") == 401
    assert new.sign_in().status() == 200


@pytest.mark.parametrize("text", ["{", '{"version": 2, "port": 1, "sessions": {}}'])
def test_an_unreadable_store_signs_nobody_in(served, caplog, text):
    (served.state / "web-sessions.json").write_text(text)
    assert invited(served.start(NO_PORTS)).sign_in().status() == 200
    assert "cannot read" in caplog.text


def test_tickets_and_sessions_expire_and_the_port_is_still_held(served, monkeypatch):
    browser, late = invited(served.start(NO_PORTS)).sign_in(), invited(served)
    later(monkeypatch, web_sessions.TICKET_SECONDS + 1)
    assert late.status("/v1/web/session", {"ticket": late.ticket}) == 403
    assert browser.status() == 200
    later(monkeypatch, web_sessions.SESSION_SECONDS)
    assert browser.status() == 401
    served.client.reload()
    assert browser.status("/") == 200


def test_the_oldest_session_makes_room(served, monkeypatch):
    monkeypatch.setattr(web_sessions, "MAX_PER_USER", 2)
    served.start(NO_PORTS)
    browsers = [invited(served).sign_in() for _ in range(3)]
    assert [browser.status() for browser in browsers] == [401, 200, 200]


def test_signing_out_ends_sessions_and_streams_for_good(served):
    browser = invited(served.start(NO_PORTS)).sign_in()
    stream = browser.stream()
    assert json.loads(browser.send("/v1/web/sign-out", {}).body) == {"sessions": 1}
    assert ends(stream) and browser.status() == 401
    served.stop()
    served.start()
    assert browser.status() == 401


@needs_root
def test_a_ticket_and_a_token_are_of_no_use_to_another_user(served):
    served.start(WITH_USERS)
    thief = invited_as(served, ALICE, BOB)
    assert thief.status("/v1/web/session", {"ticket": thief.ticket}) == 403
    for asker in (ALICE, 0):  # root asks for her under sudo
        browser = invited_as(served, asker, ALICE).sign_in()
        assert browser.status() == 200
        for browser.uid in (BOB, None):
            assert b"another user" in browser.send("/v1/outline").body


@needs_root
def test_leaving_control_users_ends_a_session_at_once(served):
    served.start(WITH_USERS)
    alice, bob = (invited_as(served, uid).sign_in() for uid in (ALICE, BOB))
    stream = alice.stream()
    served.config.write_text(WITH_USERS.replace(f"'{ALICE}', ", ""))
    served.client.reload()
    assert ends(stream)
    assert (alice.status(), bob.status()) == (403, 200)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def gets_through(kind, proxy_port, host, port):
    with socket.create_connection(("127.0.0.1", proxy_port), 20) as client:
        if kind == "socks":
            client.sendall(b"\x05\x01\x00")
            assert client.recv(2) == b"\x05\x00"
            try:
                target = b"\x01" + socket.inet_pton(socket.AF_INET, host)
            except OSError:
                target = bytes([3, len(host)]) + host.encode()
            client.sendall(b"\x05\x01\x00" + target + struct.pack("!H", port))
            return client.recv(2) == b"\x05\x00"
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        client.sendall(f"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n\r\n".encode())
        return client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("kind", ["socks", "connect"])
def test_the_proxy_ports_never_lead_to_the_api(served, monkeypatch, kind):
    monkeypatch.setattr(loopback, "is_needed", lambda: True)
    proxy = free_port()
    socks, plain = (proxy, "false") if kind == "socks" else ("false", proxy)
    served.start(QUIET + f"proxy: {{socks_port: {socks}, http_port: {plain}}}\n")
    control = json.loads((served.state / "control/endpoint.json").read_text())["port"]
    web = invited(served).port
    served.client.reload()
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert gets_through(kind, proxy, "127.0.0.1", other.getsockname()[1])
    for host in ("127.0.0.1", "0.0.0.0", "localhost", "127.1", "::ffff:127.0.0.1"):
        assert not gets_through(kind, proxy, host, web), host
        assert not gets_through(kind, proxy, host, control), host


def test_a_chosen_port_that_is_taken_is_reported_and_not_replaced(served):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        served.start(NO_PORTS + f"web: {{port: {port}}}\n")
        with pytest.raises(Failure, match=f"cannot open port {port} .* change `web.port`"):
            invited(served)
        assert f"port {port}" in " ".join(served.client.call(routes.STATUS).warnings)
        served.config.write_text(NO_PORTS)
        served.client.reload()
        assert invited(served).sign_in().status() == 200
        assert f"port {port}" not in " ".join(served.client.call(routes.STATUS).warnings)
    with pytest.raises(Failure, match="serves only this machine"):
        served.client.call(routes.WEB_PAIR)
