import base64
import http.client
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.proxy.rig import read, read_all, read_until
from tests.routing import snapshot_of
from tests.waiting import eventually
from turnout.core.protocols import Refusal, Refused
from turnout.proxy import http as http_exchange

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def ask(rig, *headers, method="GET", host="a.test", version="1.1"):
    lines = [f"{method} http://{host}:{rig.port}/p?q HTTP/{version}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def answer(site, response=OK):
    head = read_until(site)
    site.sendall(response)
    return head


def started(rig, *headers, **options):
    client = rig.connect("http", ask(rig, *headers, **options))
    site = rig.accept()
    read_until(site)
    return client, site


def test_connect_keeps_early_bytes(rig):
    client = rig.connect("http", b"CONNECT a.test:%d HTTP/1.1\r\n\r\nearly" % rig.port)
    assert read_until(client).startswith(b"HTTP/1.1 200 ")
    assert read(rig.accept(), 5) == b"early"


def test_failures_have_a_status_and_a_reason(rig):
    rig.router.judge.use(snapshot_of(["blocked.test -> block", "127.0.0.9 no-resolve -> block"]))
    rig.router.judge.resolver.hosts = {"slow.test": Refused(Refusal.TIMED_OUT, "too slow")}
    for host, status, reason in [
        (b"blocked.test", b"403", b"blocked"),
        (b"2130706441", b"403", b"blocked"),
        (b"missing.test", b"502", b"does not exist"),
        (b"slow.test", b"504", b"too slow"),
    ]:
        for line in (b"CONNECT %s:%d HTTP/1.1", b"GET http://%s:%d/ HTTP/1.0"):
            reply = read_all(rig.connect("http", line % (host, rig.port) + b"\r\n\r\n"))
            assert reply.split()[1] == status and reason in reply


def test_only_end_to_end_headers_pass_and_host_follows_the_target(rig):
    rig.apply(users={"al": "p:w"})
    for wrong in ("X: 1", "Proxy-Authorization: Basic YWw6cA==", "Proxy-Authorization: Basic !"):
        reply = read_all(rig.connect("http", ask(rig, wrong)))
        assert reply.startswith(b"HTTP/1.1 407") and b"Proxy-Authenticate: Basic" in reply
    login = "Proxy-Authorization: basic " + base64.b64encode(b"al:p:w").decode()
    hops = "Connection: X-Hop, Content-Length", "X-Hop: 1", "Proxy-Connection: keep-alive"
    client = rig.connect("http", ask(rig, "Host: b.test", login, *hops, "Content-Length: 0"))
    head = answer(rig.accept(), OK.replace(b"OK\r\n", b"OK\r\nKeep-Alive: timeout=5\r\n"))
    assert head == b"GET /p?q HTTP/1.1\r\nHost: a.test:%d\r\nContent-Length: 0\r\n\r\n" % rig.port
    assert read(client, len(OK)) == OK


def test_pipelined_requests_are_each_judged_and_survive_a_half_close(rig):
    hosts = ["a.test", "a.test", "blocked.test", "b.test"]
    client = rig.connect("http", b"\r\n".join(ask(rig, host=host) for host in hosts))
    client.shutdown(socket.SHUT_WR)
    first = rig.accept()
    assert b"a.test" in answer(first) and b"a.test" in answer(first)
    assert read_all(first) == b""
    assert b"b.test" in answer(rig.accept())
    replies = read_all(client)
    assert replies.startswith(OK + OK + b"HTTP/1.1 403") and replies.endswith(OK)
    eventually(lambda: not rig.flows())


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_only_an_idempotent_request_is_retried_on_a_stale_connection(rig, method):
    client, site = started(rig)
    site.sendall(OK)
    assert read(client, len(OK)) == OK
    client.sendall(ask(rig, method=method))
    read_until(site)
    site.close()
    if method == "GET":
        answer(rig.accept())
    assert read(client, 12) == (b"HTTP/1.1 200" if method == "GET" else b"HTTP/1.1 502")


def test_an_idle_server_that_hangs_up_ends_its_flow(rig):
    client, site = started(rig)
    site.sendall(OK)
    assert read(client, len(OK)) == OK
    assert [flow.carrier.received for flow in rig.flows()] == [len(OK)]
    site.close()
    eventually(lambda: not rig.flows())
    client.sendall(ask(rig, method="POST"))
    assert answer(rig.accept()).startswith(b"POST")


def test_expect_continue_and_a_chunked_upload(rig):
    client, site = started(rig, "Expect: 100-continue", "Transfer-Encoding: chunked", method="POST")
    site.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert read_until(client) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"3;x=y\r\nabc\r\n0\r\nSum: 1\r\n\r\n" + ask(rig))
    assert answer(site) == b"3\r\nabc\r\n0\r\nSum: 1\r\n\r\n"
    assert answer(site).startswith(b"GET /p?q")
    assert read(client, 2 * len(OK)) == OK + OK


def test_an_answer_before_the_body_ends_the_connection(rig):
    client, site = started(rig, "Content-Length: 99", method="POST")
    site.sendall(b"HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n")
    assert read_all(client) == b"HTTP/1.1 413 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize("upload", [True, False])
def test_a_large_body_waits_for_its_reader(rig, upload):
    length = f"Content-Length: {1 << 30}"
    client, site = started(rig, length if upload else "X: 1", method="POST")
    writer, reader = (client, site) if upload else (site, client)
    if not upload:
        site.sendall(f"HTTP/1.1 200 OK\r\n{length}\r\n\r\n".encode())
        read_until(client)
    block, sent = bytes(range(256)) * 256, 0
    writer.settimeout(0.3)
    with pytest.raises(TimeoutError):
        while sent < 128 << 20:
            sent += writer.send(block[sent % 256 :])
    assert read(reader, sent) == (block * (sent // len(block) + 1))[:sent]


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
def test_responses_without_a_body_keep_the_connection(rig, method, status):
    client, site = started(rig, method=method)
    head = b"HTTP/1.1 %d X\r\nContent-Length: 7\r\n\r\n" % status
    site.sendall(head)
    client.sendall(ask(rig))
    answer(site)
    assert read(client, len(head + OK)) == head + OK


def test_a_close_delimited_response_is_chunked_for_the_client(rig):
    client, site = started(rig)
    site.sendall(b"HTTP/1.0 200 OK\r\n\r\nbody")
    site.close()
    with http.client.HTTPResponse(client) as response:
        response.begin()
        assert (response.read(), response.will_close) == (b"body", False)


def test_an_old_client_gets_neither_chunks_nor_interim_responses(rig):
    client, site = started(rig, version="1.0")
    site.sendall(b"HTTP/1.1 103 Hints\r\n\r\n" + CHUNKED + b"2\r\nok\r\n0\r\nSum: 1\r\n\r\n")
    assert read_all(client) == b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nok"


@pytest.mark.parametrize("cause", ["server", "rules"])
def test_a_response_cut_short_does_not_look_complete(rig, cause):
    client, site = started(rig, version="1.0")
    site.sendall(CHUNKED + b"2\r\nok\r\n")
    read_until(client, b"ok")
    if cause == "server":
        site.close()
    else:
        rig.router.judge.use(snapshot_of(["a.test -> block"]))
        assert rig.run(rig.router.judge_again()) == 1
    with pytest.raises(ConnectionResetError):
        read_all(client)


def test_a_client_that_left_does_not_wait_for_ever(rig, monkeypatch):
    monkeypatch.setattr(http_exchange, "HALF_CLOSED_SECONDS", 0.05)
    client, site = started(rig)
    client.close()
    assert read_all(site) == b""


def test_upgrade_becomes_a_tunnel_with_half_close(rig):
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    client = rig.connect("http", ask(rig)[:-2] + upgrade + b"early")
    site = rig.accept()
    assert answer(site, b"HTTP/1.1 101 Go\r\n" + upgrade + b"hi").endswith(upgrade)
    assert read_until(client, b"hi") == b"HTTP/1.1 101 Go\r\n" + upgrade + b"hi"
    client.shutdown(socket.SHUT_WR)
    assert read_all(site) == b"early"
    site.sendall(b"bye")
    site.close()
    assert read_all(client) == b"bye"


def test_max_forwards_counts_down_and_ends_here_at_zero(rig):
    for method, given, passed in [
        ("OPTIONS", "5", b"4"),
        ("TRACE", "9" * 5000, b"999999999"),
        ("GET", "0", b"0"),
    ]:
        rig.connect("http", ask(rig, f"Max-Forwards: {given}", method=method))
        assert answer(rig.accept()).split(b"\r\n")[2:] == [b"Max-Forwards: " + passed, b"", b""]
    for method, status in (("OPTIONS", b"200"), ("TRACE", b"501")):
        request = ask(rig, "Max-Forwards: 0", method=method, host="missing.test")
        assert read_until(rig.connect("http", request)).split()[1] == status


def test_connection_options_strip_trailers_too(rig):
    body = b"0\r\nHop: 1\r\nSum: 1\r\n\r\n"
    client, site = started(rig, "Connection: hop", "Transfer-Encoding: chunked", method="POST")
    client.sendall(body)
    response = CHUNKED[:-2] + b"Connection: hop\r\n\r\n" + body
    assert answer(site, response) == b"0\r\nSum: 1\r\n\r\n"
    assert read_until(client) + read_until(client) == CHUNKED + b"0\r\nSum: 1\r\n\r\n"


def test_an_old_client_expects_nothing(rig):
    rig.connect("http", ask(rig, "Expect: 100-continue", version="1.0"))
    assert b"Expect" not in answer(rig.accept())


def test_responses_that_would_mislead_are_not_passed_on(rig):
    for response in (
        CHUNKED.replace(b"1.1", b"1.0"),
        OK.replace(b"200", b"407"),
        OK.replace(b"h: 2", b"h : 2"),
        OK.replace(b"h: 2", b"h: 2, 3"),
        b"HTTP/1.1 101 Unasked\r\nUpgrade: x\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 70000,
    ):
        client, site = started(rig)
        site.sendall(response)
        assert read(client, 12) == b"HTTP/1.1 502", response[:99]


def test_ambiguous_requests_are_refused(rig):
    for message, status in [
        (ask(rig, "Content-Length: 1", "Transfer-Encoding: chunked"), 400),
        (ask(rig, "Content-Length: 1", "Content-Length: 2"), 400),
        (ask(rig, "Content-Length: +1"), 400),
        (ask(rig, "Transfer-Encoding : chunked"), 400),
        (ask(rig, "Transfer-Encoding: chunked", version="1.0"), 400),
        (ask(rig, "Transfer-Encoding: chunked, identity"), 501),
        (ask(rig, "X: 1", " folded"), 400),
        (ask(rig, "X: 1\rY: 2"), 400),
        (ask(rig, "Host: a.test", "Host: b.test"), 400),
        (ask(rig, host="a.test@blocked.test"), 400),
        (ask(rig, "X: " + "x" * 70000), 431),
        (b"GET http://a.test/" + b"x" * 70000, 414),
        (ask(rig, host="[127.0.0.1]"), 400),
        (ask(rig, "Transfer-Encoding: chunked") + b"zz\r\n", 400),
        (ask(rig).replace(b"http:", b"https:"), 400),
        (b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n", 400),
        (b"CONNECT a.test HTTP/1.1\r\n\r\n", 400),
        (b"CONNECT a.test:65536 HTTP/1.1\r\n\r\n", 400),
    ]:
        assert int(read_all(rig.connect("http", message)).split()[1]) == status, message[:99]


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("way", ["socks5h", "socks4a", "http", "http --proxytunnel"])
def test_curl(rig, way):
    scheme, *options = way.split()
    port = rig.endpoint("http" if scheme == "http" else "socks")[1]
    command = ["curl", "-q", "-sS", "--noproxy", "", "-x", f"{scheme}://127.0.0.1:{port}", *options]
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: answer(rig.accept()))
        assert subprocess.check_output([*command, f"http://a.test:{rig.port}"], timeout=10) == b"ok"
