import asyncio
import base64
import errno
import logging
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pytest
import uvloop
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tests.sing_box_server import folder_with_sing_box, running, sing_box_server
from tests.upstream.peers import (
    LOCAL,
    closed_port,
    datagrams,
    echoes,
    exchange,
    nodes_of,
    refusal_of,
    tcp_server,
    udp_server,
    upstreams,
)
from tests.upstream.test_xray import children, for_each
from tests.waiting import until
from tests.xray_server import USER_ID, _running
from turnout.core.protocols import Refusal
from turnout.engines import sing_box
from turnout.nodes.links import parse_link
from turnout.upstream.engine import xray_child
from turnout.upstream.engine.installed import lacking_engine, unusable_nodes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at children in /proc")


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    with sing_box_server(tmp_path_factory.mktemp("sing-box")) as links:
        yield links


@pytest.fixture(autouse=True)
def sing_box_on_path(tmp_path, monkeypatch):
    monkeypatch.setattr("turnout.upstream.manager.SLOW_START", 60)  # however late its version comes
    monkeypatch.setenv("PATH", str(folder_with_sing_box(tmp_path)), prepend=os.pathsep)


@pytest.fixture
def no_xray(links, monkeypatch):
    monkeypatch.setattr(xray_child, "_find_bindings", lambda: None)
    monkeypatch.setattr(xray_child, "find_program", lambda _name: None)


async def carries_everything(manager, names):
    async with tcp_server() as tcp_port:

        async def check(name):
            dialer = manager.dialer(name)
            assert await echoes(dialer, LOCAL, tcp_port)
            assert await echoes(dialer, "site.test", tcp_port)
            with udp_server() as first, udp_server(bytes.upper) as second:
                async with datagrams(dialer) as (_, ask):
                    assert await ask(b"one", LOCAL, first) == (b"one", LOCAL, first)
                    assert await ask(b"two", LOCAL, second) == (b"TWO", LOCAL, second)
                    assert (await ask(b"x" * 1400, LOCAL, first))[0] == b"x" * 1400
            return True

        assert await for_each(names, check) == {}


def test_each_node_runs_on_an_engine_that_has_it(boxed):
    async def scenario():
        before = children()
        async with upstreams() as manager:
            await manager.apply(nodes_of(boxed), boxed)
            await carries_everything(manager, boxed)
            for name in boxed:
                engine = "Xray" if name.startswith("xray") else "sing-box"
                assert manager.dialer(name).describe().endswith(engine)
            assert len(children() - before) == 2
        assert children() == before

    uvloop.run(scenario())


def test_sing_box_stands_in_for_a_missing_xray(links, no_xray):
    carried = ["vless", "vmess", "vmess-ws", "ss", "ss-2022"]

    async def scenario():
        async with upstreams(links) as manager:
            await carries_everything(manager, carried)
            assert "with_utls" in manager.problem("reality-vision")
            assert "Xray is not installed" in manager.problem("vless-xhttp")
            refused = await refusal_of(manager.dialer("vless-xhttp").connect([LOCAL], 9))
            assert refused.refusal is Refusal.NODE_DOWN

    asyncio.run(scenario())


def test_wireguard_runs_inside_sing_box(no_xray, tmp_path):
    def encoded(raw):
        return base64.b64encode(raw).decode()

    ours, theirs = X25519PrivateKey.generate(), X25519PrivateKey.generate()
    peer = {
        "public_key": encoded(ours.public_key().public_bytes_raw()),
        "allowed_ips": "10.9.0.2/32",
    }

    async def scenario(port):
        key, public = encoded(ours.private_bytes_raw()), theirs.public_key().public_bytes_raw()
        link = f"wg://{quote(key)}@{LOCAL}:{port}?publickey={encoded(public)}&address=10.9.0.2"
        async with upstreams({"wg": link}) as manager, tcp_server() as site:
            # sing-box delivers to loopback what is sent to its own address.
            assert await echoes(manager.dialer("wg"), "10.9.0.1", site)

    with closed_port() as port:
        server = {"type": "wireguard", "address": "10.9.0.1/32", "listen_port": port}
        server |= {"private_key": encoded(theirs.private_bytes_raw()), "peers": [peer]}
        with running({"endpoints": [server]}, tmp_path / "log"):
            uvloop.run(scenario(port))


@pytest.mark.parametrize(
    ("query", "layers"),
    [
        ("", [{}]),
        ("seed=s&headerType=wechat-video", [{"value": "s"}, {"header": "wechat"}]),
        ("headerType=dns&host=a.test", [{}, {"header": "dns", "value": "a.test"}]),
    ],
)
def test_mkcp(query, layers, tmp_path):
    async def scenario(port):
        link = f"vmess://{USER_ID}@{LOCAL}:{port}?type=kcp&{query}"
        async with upstreams({"kcp": link}) as manager, tcp_server() as site:
            assert await echoes(manager.dialer("kcp"), LOCAL, site)

    masks = {"udp": [{"type": "mkcp-legacy", "settings": layer} for layer in layers]}
    allow = {"finalRules": [{"action": "allow", "ip": ["127.0.0.0/8"]}]}
    with closed_port() as port:
        inbound = {"protocol": "vmess", "listen": LOCAL, "port": port}
        inbound["settings"] = {"clients": [{"id": USER_ID}]}
        inbound["streamSettings"] = {"network": "kcp", "finalmask": masks}
        config = {"inbounds": [inbound], "outbounds": [{"protocol": "freedom", "settings": allow}]}
        with _running(config, tmp_path / "log"):
            uvloop.run(scenario(port))


def test_dead_silent_and_rejected_nodes_leave_the_rest_working(boxed, caplog):
    caplog.set_level(logging.DEBUG, "turnout")

    async def scenario():
        nodes = nodes_of({"good": boxed["tuic"], "cloaked": boxed["salamander"]})
        with closed_port() as dead_port:
            nodes["dead"] = replace(nodes["good"], port=dead_port)
            nodes["cloaked"] = replace(nodes["cloaked"], obfs_password="another")
            nodes["rejected"] = replace(nodes["good"], congestion="nonsense")
            async with upstreams() as manager:
                await manager.apply(nodes)
                await carries_everything(manager, ["good"])
                assert "(UDP): connection refused" in manager.problem("dead")
                assert "no answer" in manager.problem("cloaked")
                assert "sing-box rejects" in manager.problem("rejected")

    uvloop.run(scenario())
    assert USER_ID not in caplog.text and "secret" not in caplog.text


def test_the_child_is_private_keeps_flows_over_a_change_and_is_restarted(boxed):
    async def scenario():
        before, first = children(), {"home": boxed["tuic"]}
        async with upstreams(first) as manager, tcp_server() as port:
            home, (old,) = manager.dialer("home"), children() - before
            assert USER_ID.encode() not in Path(f"/proc/{old}/cmdline").read_bytes()
            await refusal_of(home.connect(["sp.v2.udp-over-tcp.arpa"], 1))
            with (await home.connect([LOCAL], port)).socket as sock:
                async with upstreams({"x": f"socks5://{LOCAL}:{sock.getpeername()[1]}"}) as other:
                    await refusal_of(other.dialer("x").connect([LOCAL], port))
                await manager.apply(nodes_of(first | {"spare": boxed["hy2"]}))
                await asyncio.sleep(2.2)  # an old child with no flows would have gone
                assert await exchange(sock) == b"hello"
            await until(lambda: old not in children())
            link = await home.open_datagrams(print)
            os.kill((children() - before).pop(), signal.SIGKILL)
            await until(lambda: link.closed and manager.problem("home"))
            await until(lambda: manager.problem("home") is None)
            assert await echoes(home, LOCAL, port)

    uvloop.run(scenario())


def test_hundreds_of_nodes_wait_for_their_first_flow_and_share_a_child(links):
    asked = []

    async def bootstrap(name):
        asked.append(name)
        return [LOCAL]

    async def scenario():
        before, node = children(), parse_link(links["vless"])
        nodes = {f"n{index}": replace(node, host=f"n{index}.test") for index in range(300)}
        nodes["odd"] = parse_link(f"vless://{USER_ID}@a.test:1?type=xhttp&security=tls&insecure=1")
        async with upstreams(bootstrap=bootstrap) as manager, tcp_server() as port:
            await manager.apply(nodes, {"n0"})
            assert asked == ["n0.test"] and manager.is_untried("n1")
            assert "xhttp" in manager.problem("odd")
            with (await manager.dialer("n0").connect([LOCAL], port)).socket as sock:
                seen = set()
                for index in range(1, 30):
                    assert await echoes(manager.dialer(f"n{index}"), LOCAL, port)
                    seen |= children() - before
                del nodes["n200"]
                await manager.apply(nodes, {"n250"})
                assert len(seen | children() - before) == 2
                assert await exchange(sock) == b"hello"

    uvloop.run(scenario())


@pytest.mark.skipif(os.geteuid() != 0, reason="marks need root")
def test_every_socket_carries_the_mark(boxed):
    async def scenario():
        before = children()
        async with upstreams(mark=0x7A51) as manager, tcp_server() as port:
            await manager.apply(nodes_of(boxed), boxed)
            with ExitStack() as flows:
                for name in boxed:
                    stream = await manager.dialer(name).connect([LOCAL], port)
                    assert await exchange(flows.enter_context(stream.socket)) == b"hello"
                table = subprocess.check_output(["ss", "-tuanpeH"], text=True).splitlines()
                rows = [row for pid in children() - before for row in table if f"pid={pid}," in row]
                assert len(rows) > 2 * len(boxed)
                assert [row for row in rows if "fwmark:0x7a51" not in row] == []

    uvloop.run(scenario())


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        ("obfs-local;obfs=http;obfs-host=cover.test", b"Host: cover.test"),
        ("v2ray-plugin;host=cover.test;path=/a\\;b", b"GET /a;b "),
    ],
)
def test_plugins_wrap_a_stream_cipher(plugin, expected):
    async def scenario():
        heard = bytearray()

        async def listen(reader, writer):
            heard.extend(await reader.read(4096))

        async with tcp_server(listen) as port:
            link = f"ss://aes-256-cfb:secret@{LOCAL}:{port}?plugin={quote(plugin)}"
            async with upstreams({"ss": link}) as manager:
                attempt = asyncio.create_task(echoes(manager.dialer("ss"), LOCAL, port))
                await until(lambda: heard)
                await asyncio.gather(attempt, return_exceptions=True)
        return heard

    assert expected in uvloop.run(scenario())


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo sing-box version 1.9.0", "too old"),
        ("echo sing-box version 1.13.0; echo Tags: with_utls", "with_quic"),
        ("exit 1", "fails"),
    ],
)
def test_an_unfit_build_is_named(script, reason, tmp_path):
    program = tmp_path / "sing-box"
    program.unlink()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    assert reason in lacking_engine(parse_link(f"tuic://{USER_ID}:secret@a.test"))


def test_a_passing_failure_to_run_it_is_not_held_against_it(monkeypatch):
    def exhausted(*_, **__):
        raise OSError(errno.EMFILE, "none left")

    nodes = {"quic": parse_link(f"tuic://{USER_ID}:secret@a.test")}
    with monkeypatch.context() as shortage:
        shortage.setattr(subprocess, "Popen", exhausted)
        assert "fails" in unusable_nodes(nodes)["quic"]
    assert unusable_nodes(nodes) == {}


def test_our_timer_and_not_sing_boxs_own_ends_a_quiet_udp_session(boxed, monkeypatch):
    """Its own cannot be outwaited here, so ours is shown to be the one in force."""
    assert sing_box.IDLE_SECONDS > 300
    monkeypatch.setattr(sing_box, "IDLE_SECONDS", 1)

    async def scenario():
        async with upstreams({"trojan": boxed["trojan"]}) as manager:
            with udp_server() as port:
                async with datagrams(manager.dialer("trojan")) as (link, ask):
                    await ask(b"one", LOCAL, port)
                    await until(lambda: link.closed)

    uvloop.run(scenario())
