"""Subscriptions against a small panel, and as local files."""

import base64
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from turnout.config import archive
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.members import members_path
from turnout.config.redaction import Redacted, accept_edit
from turnout.storage.sealing import is_sealed

LINKS = "socks5://u:hunter2@192.0.2.1:1#Tokyo\nsocks5://192.0.2.2:1#Trial\n"
GIB = 1 << 30


class Panel(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        status, headers, body = self.server.answer(self)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def panels():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Panel) for _ in range(2)]
    for server in servers:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/sub"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def own_folders(cli, monkeypatch):
    for name in ("TURNOUT_STATE", "TURNOUT_CONFIG"):
        monkeypatch.setenv(name, cli.env[name])


def account(cli):
    return next(row["subscription"] for row in cli.json("node", "list") if row["name"] == "acme")


def test_a_choosy_provider_is_served_and_its_account_shown(cli, panels):
    panel, expires = panels[0], int(time.time()) + 2 * 86_400
    headers = {
        "Subscription-Userinfo": f"upload={GIB}; download={94 * GIB}; total={100 * GIB};"
        f" expire={expires}",
        "Profile-Update-Interval": "6",
        "Announce": "base64:" + base64.b64encode(b"New\x1b servers").decode(),
    }
    panel.answer = lambda request: (
        (200, headers, LINKS)
        if request.headers["User-Agent"].startswith("clash")
        else (403, {}, "")
    )
    added = cli("node", "add", "acme", panel.url, "--exclude", "trial")
    assert "has 1 node" in added.stdout and "95 GiB of 100 GiB used" in added.stdout
    assert r"Notice from acme: New\x1b servers" in added.stdout
    assert "only 5 GiB" in added.stderr and "expires soon" in added.stderr
    assert not any("X-Hwid" in sent for sent in panel.requests)

    panel.requests.clear()
    headers["Subscription-Userinfo"] = "upload=0; download=7; total=0; expire=1000000000"
    panel.answer = lambda _: (200, headers, "socks://127.0.0.1:1080#Renew%20now")
    assert "Renew now" in cli("node", "update", status=1).stderr
    assert [sent["User-Agent"][:5] for sent in panel.requests] == ["clash"]
    now = account(cli)
    assert (now["nodes"], now["used"], now["total"], now["every"]) == (1, 7, None, 21_600)
    assert "Renew now" in now["notices"] and "expired on 2001" in now["warnings"][0]
    cli.config.write_text(cli.config.read_text().replace("exclude: trial", "every: 1h"))
    assert (account(cli)["nodes"], account(cli)["every"]) == (2, 3600)


def test_headers_and_the_device_id_stay_with_the_provider(cli, panels):
    panel, other = panels
    panel.answer = lambda _: (404, {"X-Hwid-Not-Supported": "true"}, "")
    assert "device_id: true" in cli("node", "add", "bare", panel.url, status=1).stderr

    panel.requests.clear()
    panel.answer = lambda _: (302, {"Location": other.url}, "")
    other.answer = lambda _: (200, {}, LINKS)
    options = "--header", "mode: hunter2", "--device-id", "true", "--user-agent", "Mine/1"
    cli("node", "add", "acme", panel.url, *options)
    cli("node", "update", "acme")
    first, second = panel.requests
    assert (first["Mode"], first["User-Agent"]) == ("hunter2", "Mine/1")
    assert first["X-Hwid"] == second["X-Hwid"] and len(first["X-Hwid"]) == 32
    sent = other.requests[0]
    assert (sent["Mode"], sent["X-Hwid"], sent["User-Agent"]) == (None, None, "Mine/1")

    text, running = cli.config.read_text(), cli.load()
    shown = Redacted(text, cli.config).text
    assert "hunter2" not in shown + repr(running) and "Mine/1" in shown
    assert accept_edit(shown, text, running)[0] == text
    with pytest.raises(ConfigError, match="belongs to another URL"):
        accept_edit(shown.replace("<secret subscriptions.acme.url>", other.url), text, running)


def test_a_file_of_links_is_copied_backed_up_encrypted_and_removed(cli):
    (cli.folder / "links.txt").write_text(LINKS, "utf-16")
    assert "has 2 nodes" in cli("node", "add", "acme", "links.txt").stdout
    cli("node", "use", "acme.trial")
    copy, state = cli.load().subscriptions["acme"].path, cli.folder / "state"
    assert copy.name.startswith("turnout-node-")

    packed, _ = archive.collect(cli.config, state)
    planned = archive.plan(packed, cli.folder / "b", cli.folder / "new/config.yaml", state, False)
    assert list(planned.config.nodes) == ["acme.tokyo", "acme.trial"]
    assert planned.entries[cli.folder / "new" / copy.name].is_private

    secret = {"TURNOUT_PASSPHRASE": "a long enough passphrase"}
    cli("config", "encrypt", env=secret)
    assert is_sealed(copy.read_bytes())
    assert "has 2 nodes" in cli("node", "update", env=secret).stdout
    cli("node", "remove", "acme", env=secret)
    assert not copy.exists()


def test_only_root_may_turn_a_value_into_a_path(cli):
    (cli.folder / "links.txt").write_text(LINKS)
    text = "subscriptions: {acme: {url: 'https://a.test/s', user_agent: links.txt}}"
    with pytest.raises(ConfigError, match="only root may name a new file"):
        accept_edit(
            "subscriptions: {acme: {path: links.txt}}", text, parse_config(text, cli.config)
        )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("path: absent.txt", "cannot be read"),
        ("path: config.yaml", "cannot be used"),
        ("path: a, url: 'https://a.test/s'", "or else"),
        ("path: a, every: 1h", "every is for a URL"),
        ("url: 'https://a.test/s', exclude: '('", "not a regular expression"),
        ("url: 'https://a.test/s', headers: {Host: a}", "sets the header Host itself"),
        ('url: "https://a.test/s", headers: {A: "b\\r\\nC: d"}', "one line"),
    ],
)
def test_mistakes_are_refused(cli, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_config(f"subscriptions: {{acme: {{{keys}}}}}", cli.config)


def test_no_node_is_turnouts_own_port(cli):
    assert "own port" in cli("node", "add", "a", "http://localhost:8080", status=2).stderr
    url = "https://a.test/s"
    (saved := members_path("acme", url)).parent.mkdir(parents=True)
    saved.write_text(  # as version 0.1 wrote it
        '{"version":1,"skipped":"","members":{"a":["9 days","socks://127.0.0.1:1080"],'
        '"b":["B","http://127.0.0.1:8080"],"c":["C","socks5://192.0.2.1:1"]}}'
    )
    config = parse_config(f"subscriptions: {{acme: '{url}'}}", cli.config)
    assert list(config.nodes) == ["acme.c"]
    assert "own port: b" in config.subscriptions["acme"].problem
