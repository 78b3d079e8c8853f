import asyncio
import http.client
import json
import os
import socket
import stat
from contextlib import closing

import pytest

from tests.control.served import SAFE_DNS, IdleDaemon, serving
from tests.nodes.test_wg_quick import FILE, OTHER
from turnout.api import listener, server
from turnout.config.edits import AddNode, AddRule, EditRequest
from turnout.control import routes, transport
from turnout.control.client import AccessDenied, Conflict, ControlClient, NotRunning
from turnout.control.messages import (
    MAX_EXPLAIN_BATCH,
    MAX_REQUEST_BYTES,
    ExplainQuery,
    ProfileImport,
)
from turnout.core.errors import BadInput, Failure


@pytest.fixture
def daemon(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(SAFE_DNS + "split_tunnel:\n  rules:\n    - ads.example -> block\n")
    return IdleDaemon(path)


@pytest.fixture
def place(tmp_path):
    return tmp_path / "control.sock"


@pytest.fixture
def client(daemon, place):
    with serving(daemon, place):
        yield ControlClient(place)


@pytest.mark.parametrize("folder", ["state", "long" * 50])
def test_socket_is_private_at_any_path_and_goes_on_close(daemon, tmp_path, folder):
    place = tmp_path / folder / "control.sock"
    with serving(daemon, place):
        assert stat.S_IMODE(place.stat().st_mode) == 0o600
        assert ControlClient(place).status() == asyncio.run(daemon.status())
    assert not place.exists()


def test_stale_socket_means_not_running_and_is_replaced(daemon, place, monkeypatch):
    monkeypatch.chdir(place.parent)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(place.name)
    with pytest.raises(NotRunning):
        ControlClient(place).status()
    with serving(daemon, place):
        assert ControlClient(place).flows() == []


def test_a_file_in_the_way_is_kept(daemon, place):
    place.write_text("mine")
    with pytest.raises(Failure, match="cannot make the control socket"), serving(daemon, place):
        pass
    assert place.read_text() == "mine"


def test_the_kernels_word_on_the_peer_decides(client, daemon, monkeypatch):
    asked = []
    monkeypatch.setattr(
        listener.transport, "may_control", lambda uid, _users: bool(asked.append(uid))
    )
    with pytest.raises(AccessDenied):
        client.edit(EditRequest([AddRule("a.example")]))
    assert asked == [os.geteuid()]
    assert daemon.requests == []


def test_log_pages(client, daemon):
    for message in "abcd":
        daemon.record(message)
    assert [entry.message for entry in client.log(0, 2)] == ["c", "d"]
    assert [entry.message for entry in client.log(3, 100)] == ["d"]


def test_explain_keeps_order_around_a_bad_query(client):
    targets = ["ads.example", "not a name", "10.0.0.1"]
    first, bad, last = client.explain([ExplainQuery(t, resolve=False) for t in targets])
    assert (first.explanation.action, last.explanation.action) == ("block", "direct")
    assert bad.explanation is None
    assert bad.error
    with pytest.raises(BadInput, match="at most"):
        client.explain([ExplainQuery("10.0.0.1")] * (MAX_EXPLAIN_BATCH + 1))


def test_edit_on_a_stale_revision_is_a_conflict(client):
    revision = client.status().revision
    assert client.edit(EditRequest([AddRule("a.example")], revision)).revision != revision
    with pytest.raises(Conflict):
        client.edit(EditRequest([AddRule("b.example")], revision))
    assert client.status().rules == 2


def test_bad_config_is_bad_input(client, daemon):
    daemon.config.path.write_text("\nnonsense: 1\n")
    with pytest.raises(BadInput, match=r"config\.yaml:2: "):
        client.reload()


def test_a_fault_in_the_daemon_does_not_reach_the_reply(client, daemon):
    daemon.flows = lambda: {}["hunter2"]
    with pytest.raises(Failure, match="internal error") as caught:
        client.flows()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("method", "route", "body", "status"),
    [
        ("GET", "/v2/status", None, 404),
        ("GET", "/v1/reload", None, 405),
        ("GET", "/v1/log?limit=-1", None, 400),
        ("GET", "/v1/log?after=soon", None, 400),
        ("POST", "/v1/edit", b"{", 400),
        ("POST", "/v1/edit", b'{"edits": [], "path": "other.yaml"}', 400),
        ("POST", "/v1/explain", b'[{"target": "\xff"}]', 400),
        pytest.param("POST", "/v1/explain", b" " * (MAX_REQUEST_BYTES + 1), 413, id="large"),
    ],
)
def test_bad_requests_get_a_problem(client, place, method, route, body, status):
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = transport.connect(place, 10)
        connection.request(method, route, body)
        response = connection.getresponse()
        assert response.status == status
        assert json.load(response)["error"]
    assert client.status().rules == 1


def test_one_connection_carries_several_requests_and_ends_at_nonsense(client, place):
    with transport.connect(place, 10) as connection:
        connection.sendall(
            b"HEAD /v1/status HTTP/1.1\r\nHost: x\r\n\r\n"
            b"POST /v1/explain HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n1\r\n[\r\n1\r\n]\r\n0\r\n\r\n"
            b"hunter2\r\n\r\n"
        )
        with connection.makefile("rb") as file:
            replies = file.read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"405", b"100", b"200", b"400"]
    assert replies[2].endswith(b"\r\n\r\n[]")
    assert b"hunter2" not in replies[3]


def test_a_user_can_hold_only_so_many_connections(client, place, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS_PER_USER", 1)
    with transport.connect(place, 10), transport.connect(place, 10) as second:
        assert second.recv(1) == b""


def test_no_call_chooses_where_wireguard_listens(client, daemon):
    before = daemon.config.path.read_text()
    calling = f"[Peer]\nPublicKey = {OTHER}\nAllowedIPs = 10.9.0.0/24\n"
    text = FILE.replace("DNS", "ListenPort = 53\nDNS") + calling
    shared = json.dumps({"turnout_profile": 1, "name": "trip", "nodes": {"wg": {"wg_quick": text}}})
    with pytest.raises(BadInput, match="ListenPort"):
        client.edit(EditRequest([AddNode("wg", wg_quick=text)]))
    with pytest.raises(BadInput, match="ListenPort"):
        client.call(routes.IMPORT_PROFILE, ProfileImport(shared, with_nodes=True))
    assert daemon.config.path.read_text() == before
