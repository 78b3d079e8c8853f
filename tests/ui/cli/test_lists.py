import hashlib
import socket
import subprocess
from contextlib import contextmanager

import msgspec
import pytest

from tests.list_server import list_server
from tests.lists.test_geodata import SITES
from tests.upstream.peers import closed_port
from tests.waiting import eventually
from turnout.config.edits import AddList, AddListFile, EditRequest
from turnout.control.client import ControlClient, NotRunning
from turnout.control.messages import ExplainQuery


@pytest.fixture
def web():
    with list_server() as server:
        yield server


def action(cli, target, *options):
    return cli.json("explain", target, *options)["action"]


@contextmanager
def running(cli):
    with cli.start("run", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as daemon:
        try:
            assert any("ready" in line for line in daemon.stdout)
            yield ControlClient(cli.folder / "state" / "control.sock")
        finally:
            daemon.terminate()
            said = daemon.stdout.read()
    assert "Traceback" not in said
    assert "secret" not in said


def test_a_bad_download_keeps_the_old_copy(cli, web):
    web.pages["/a"] = b"a.example\nb.example\n%%%\n"
    assert "entries: 2" in cli("list", "add", "ads", f"{web.url}/a?secret", "--every", "1h").stdout
    cli("st", "add", "list:ads", "--via", "block")
    assert "already up to date" in cli("list", "update").stdout
    assert [status for _, status, _ in web.seen] == [200, 304]
    for page, cause in [(b"", "empty"), (b"# none\n", "entr"), (b"<html></html>", "HTML")]:
        web.pages["/a"] = page
        assert cause in cli("list", "update", "ads", status=1).stderr
    shown = cli.json("list", "show", "ads")
    assert (shown["entries"], shown["size"], shown["skipped_lines"][0]["line"]) == (2, 24, 3)
    assert "HTML" in shown["error"]
    assert "secret" not in str(shown)
    assert action(cli, "a.example") == "block"
    assert "is used by the rule" in cli("list", "remove", "ads", status=2).stderr

    (copy,) = cli.folder.glob("state/downloads/*.copy")
    copy.write_bytes(b"\0\1damaged")
    assert "rule 1 is skipped" in cli("check").stderr


def test_a_list_is_replaced_only_by_one_that_works(cli, web):
    web.pages["/a"] = b"a.example\n"
    failed = cli("list", "add", "ads", f"{web.url}/typo", "--every", "2h", status=1)
    assert "404" in failed.stderr and "Added" not in failed.stdout
    cli("list", "add", "ads", f"{web.url}/a", "--replace")
    cli("st", "add", "list:ads", "--via", "block")
    assert "404" in cli("list", "add", "ads", f"{web.url}/b", "--replace", status=2).stderr
    assert action(cli, "a.example") == "block"
    assert cli.json("list", "show", "ads")["every"] == 7200
    (cli.folder / "mine.txt").write_text("b.example\n")
    cli("list", "add", "ads", "mine.txt", "--replace")
    assert action(cli, "b.example") == "block"


def test_a_download_takes_its_route_or_none(cli, web):
    web.pages["/a"] = b"a.example\n"
    lists = (
        f"lists: {{x: 'http://lists.example:{web.port}/a', y: {{url: '{web.url}/a', via: off}}}}"
    )
    nodes = f"nodes: {{home: '{web.url}', 'off': 'socks5://127.0.0.1:9'}}"
    cli.configure("list:x -> direct", more=f"{lists}\n{nodes}\n")
    unfetched = cli.json("explain", "a.example", "--no-resolve")
    assert unfetched["action"] == "tunnel"
    assert "list:x has not been fetched" in unfetched["notes"][0]
    assert "node off is down" in cli("list", "update", "y", status=1).stderr
    assert web.seen == []
    assert action(cli, "a.example") == "direct"
    assert web.tunnelled == [f"lists.example:{web.port}"]


def test_geodata_must_match_its_checksum(cli, web):
    web.pages |= {"/dlc.dat": SITES, "/dlc.dat.sha256sum": b"0" * 64 + b"  dlc.dat\n"}
    cli.configure("geosite:shop -> direct", more=f"geosite: {web.url}/dlc.dat\n")
    done = cli("explain", "shop.example")
    assert "checksum" in done.stderr
    assert "-> tunnel" in done.stdout
    web.pages["/dlc.dat.sha256sum"] = f"{hashlib.sha256(SITES).hexdigest()}  dlc.dat\n".encode()
    assert action(cli, "shop.example") == "direct"
    assert "did you mean shop" in cli("st", "add", "geosite:shops", status=2).stderr
    del web.pages["/dlc.dat.sha256sum"]
    web.pages["/dlc.dat"] = SITES.replace(b"SHOP", b"SHIP")
    assert "has no geosite:shop" in cli("list", "update", status=1).stderr


def test_the_daemon_retries_applies_and_starts_from_the_cache(cli, web):
    with closed_port() as port:
        pass
    cli.configure(
        "list:ads -> block",
        more=f"lists: {{ads: {{url: '{web.url}/a?secret', every: 1s}}}}\n"
        f"proxy: {{socks_port: false, http_port: {port}}}\nnodes: {{home: '{web.url}'}}\n",
    )
    cli.config.write_text(cli.config.read_text().replace("dns: {", "dns: {port: false, "))

    def connect(name):
        sock = socket.create_connection(("127.0.0.1", port), 10)
        sock.sendall(f"CONNECT {name}:{web.port} HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
        assert b" 200 " in sock.recv(1000)
        return sock

    def blocks(name):
        return client.explain([ExplainQuery(name)])[0].explanation.action == "block"

    with running(cli) as client, connect("a.example"), connect("b.example"):
        assert "rule 1 is skipped" in str(client.status().warnings)
        web.pages["/a"] = b"a.example\n"
        eventually(lambda: [flow.name for flow in client.flows()] == ["b.example"])
        eventually(lambda: not client.status().warnings)
        web.pages["/a"] = b"c.example\n"
        cli("list", "update", "ads")
        assert blocks("c.example")
        assert not blocks("a.example")

        (cli.folder / "mine.txt").write_text("d.example\n")
        assert "in effect now" in cli("list", "add", "mine", "mine.txt").stdout
        client.edit(EditRequest([AddList("sent", contents=b"e.example\nf.example\n")]))
        shown = cli.json("list", "show")
        assert {each["name"]: each["entries"] for each in shown} == {"ads": 1, "mine": 1, "sent": 2}
        assert "404" in cli("list", "add", "sent", f"{web.url}/b", "--replace", status=2).stderr
        cli("list", "add", "sent", f"{web.url}/a", "--replace")
        assert cli.json("list", "show", "sent")["entries"] == 1
        cli("list", "remove", "sent")
        assert not list(cli.folder.glob("turnout-list-*"))
    with pytest.raises(NotRunning):
        client.status()
    web.pages.clear()
    with running(cli) as client:
        assert blocks("c.example")
        eventually(lambda: "old copy is in use" in str(client.status().warnings))


def test_the_api_takes_no_path():
    request = msgspec.json.encode(EditRequest([AddListFile("x", path="mine.txt")]))
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(request, type=EditRequest)
