import asyncio
import logging
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import uvloop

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
from tests.waiting import until
from tests.xray_server import USER_ID
from turnout.core.protocols import Refusal, Refused
from turnout.upstream import socks
from turnout.upstream.engine import dialer as engine_dialer
from turnout.upstream.engine import supervisor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at children in /proc")


def children(pid=None):
    """The live Xray processes that `pid` started."""
    found = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (entry / "stat").read_text().rpartition(")")[2].split()[:2]
            if int(parent) == (pid or os.getpid()) and state != "Z":
                found.add(int(entry.name))
    return found


async def for_each(links, check):
    results = await asyncio.gather(*map(check, links), return_exceptions=True)
    return {name: result for name, result in zip(links, results, strict=True) if result is not True}


def test_one_child_carries_tcp_and_udp_for_every_kind_of_node(links, run):
    async def scenario():
        before = children()
        async with upstreams(links) as manager, tcp_server() as tcp_port:

            async def check(name):
                dialer = manager.dialer(name)
                assert await echoes(dialer, LOCAL, tcp_port)
                assert await echoes(dialer, "site.test", tcp_port)
                with udp_server() as first, udp_server(bytes.upper) as second:
                    async with datagrams(dialer) as (_, ask):
                        assert await ask(b"one", LOCAL, first) == (b"one", LOCAL, first)
                        assert await ask(b"two", LOCAL, second) == (b"TWO", LOCAL, second)
                return True

            assert await for_each(links, check) == {}
            assert len(children() - before) == 1
        assert children() == before

    run(scenario())


@pytest.mark.skipif(os.geteuid() != 0, reason="binds ports 53 and 443")
@pytest.mark.parametrize("port", [53, 443])
def test_a_link_that_starts_on_a_port_special_to_xray_reaches_others_too(links, port):
    host = f"127.77.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"

    async def scenario():
        with udp_server(host=host, port=port), udp_server(bytes.upper) as other:
            async with upstreams(links) as manager:

                async def check(name):
                    async with datagrams(manager.dialer(name)) as (_, ask):
                        assert await ask(b"one", host, port) == (b"one", host, port)
                        assert await ask(b"two", LOCAL, other) == (b"TWO", LOCAL, other)
                    return True

                assert await for_each(links, check) == {}

    uvloop.run(scenario())


def test_a_udp_port_rests_before_another_association_gets_it(links, monkeypatch):
    monkeypatch.setattr(engine_dialer, "PORT_REST_SECONDS", 3600)
    monkeypatch.setattr(engine_dialer, "_freed_at", {})

    async def scenario():
        ports = []
        async with upstreams(links) as manager:
            for _ in range(800):  # left to chance, about ten would repeat
                async with datagrams(manager.dialer("vless")) as (link, _):
                    ports.append(link._socket.getpeername()[1])
        return ports

    assert len(set(uvloop.run(scenario()))) == 800


def test_a_client_that_half_closes_gets_a_late_reply(links):
    async def late(reader, writer):
        await reader.readexactly(5)
        await asyncio.sleep(2.5)  # Xray's own timer would end the flow after 1 to 2 s
        writer.write(b"late")

    async def scenario():
        async with upstreams(links) as manager, tcp_server(late) as port:

            async def check(name):
                with (await manager.dialer(name).connect([LOCAL], port)).socket as sock:
                    sock.send(b"hello")
                    sock.shutdown(socket.SHUT_WR)
                    return await asyncio.get_running_loop().sock_recv(sock, 9) == b"late"

            assert await for_each(links, check) == {}

    uvloop.run(scenario())


def test_a_client_may_wait_before_it_speaks_and_sees_the_end(links):
    async def once(reader, writer):
        writer.write(await reader.readexactly(5))

    async def scenario():
        async with upstreams(links) as manager, tcp_server(once) as port:

            async def check(name):
                with (await manager.dialer(name).connect([LOCAL], port)).socket as sock:
                    await asyncio.sleep(0.5)
                    return (await exchange(sock), await exchange(sock, b"")) == (b"hello", b"")

            assert await for_each(links, check) == {}

    uvloop.run(scenario())


def test_only_the_daemon_can_use_the_child(links):
    async def scenario():
        seen, before = [], children()
        async with upstreams({"home": links["vless"]}) as manager, tcp_server() as port:
            dialer = manager.dialer("home")
            with (await dialer.connect([LOCAL], port)).socket as sock:
                child_port = sock.getpeername()[1]
            guesses = {
                "open": f"socks5://{LOCAL}:{child_port}",
                "guess": f"socks5://home:home@{LOCAL}:{child_port}",
                "http": f"http://{LOCAL}:{child_port}",
            }
            async with upstreams(guesses) as stranger:
                for name in guesses:
                    assert await refusal_of(stranger.dialer(name).connect([LOCAL], port))
            with udp_server(lambda data: seen.append(data) or data) as udp_port:
                async with datagrams(dialer) as (link, ask):
                    forged = bytes(3) + socks.encode_endpoint(LOCAL, udp_port) + b"forged"
                    with socket.socket(type=socket.SOCK_DGRAM) as other:
                        other.sendto(forged, link._socket.getpeername())
                        other.sendto(forged, (LOCAL, child_port))
                    await ask(b"ours", LOCAL, udp_port)
                    with pytest.raises(Refused, match="too large"):
                        link.send(bytes(9000), LOCAL, udp_port)
            assert seen == [b"ours"]
            (pid,) = children() - before
            assert os.getpgid(pid) == pid
            for part in ("cmdline", "environ"):
                assert USER_ID.encode() not in Path(f"/proc/{pid}/{part}").read_bytes()

    uvloop.run(scenario())


def test_a_killed_child_ends_its_links_and_is_restarted(links):
    async def scenario():
        before = children()
        async with upstreams({"home": links["trojan"]}) as manager, tcp_server() as port:
            link = await manager.dialer("home").open_datagrams(print)
            os.kill((children() - before).pop(), signal.SIGKILL)
            await until(lambda: link.closed and manager.problem("home"))
            assert "Xray stopped" in manager.problem("home")
            await until(lambda: manager.problem("home") is None)
            assert await echoes(manager.dialer("home"), LOCAL, port)

    uvloop.run(scenario())


def test_a_change_keeps_flows_and_the_old_child_goes_once_they_end(links, monkeypatch):
    monkeypatch.setattr(supervisor, "DRAIN_POLL_INTERVAL", 0.05)

    async def scenario():
        before, first = children(), {"home": links["vless"], "spare": links["ss"]}
        async with upstreams(first) as manager:
            home, (old,) = manager.dialer("home"), children() - before
            assert await manager.apply(nodes_of(first)) == set()
            assert children() - before == {old}
            async with tcp_server() as port:
                with (await home.connect([LOCAL], port)).socket as sock:
                    assert await exchange(sock) == b"hello"
                    changed = await manager.apply(nodes_of(first | {"spare": links["trojan"]}))
                    assert changed == {"spare"}
                    assert manager.dialer("home") is home
                    assert await echoes(manager.dialer("spare"), LOCAL, port)
                    await asyncio.sleep(0.3)
                    assert await exchange(sock) == b"hello"
            await until(lambda: old not in children())
            assert await manager.apply({}) == {"home", "spare"}
            assert (await refusal_of(home.connect([LOCAL], port))).refusal is Refusal.NODE_DOWN

    uvloop.run(scenario())


def test_changes_to_other_nodes_do_not_end_the_flows_of_an_unchanged_one(links, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_DRAINING", 2)

    async def scenario():
        async with upstreams() as manager, tcp_server() as port:
            with ExitStack() as flows:
                held = []
                for kind in ("ss", "trojan") * 3:
                    await manager.apply(nodes_of({"home": links["vless"], "other": links[kind]}))
                    stream = await manager.dialer("home").connect([LOCAL], port)
                    held.append(flows.enter_context(stream.socket))
                    assert await exchange(held[-1]) == b"hello"
                assert [await exchange(sock) for sock in held] == [b"hello"] * len(held)

                # After a change of address no child from before it may serve.
                manager.reconnect({"home"})
                assert await asyncio.get_running_loop().sock_recv(held[0], 9) == b""

    uvloop.run(scenario())


def test_the_number_of_draining_children_is_bounded(links, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_DRAINING", 1)

    async def scenario():
        before = children()
        async with upstreams() as manager, tcp_server() as port:
            with ExitStack() as flows:
                for kind in ("vless", "ss", "trojan"):
                    await manager.apply(nodes_of({"home": links[kind]}))
                    flows.enter_context((await manager.dialer("home").connect([LOCAL], port))[0])
                assert len(children() - before) == 2

    uvloop.run(scenario())


def test_rejected_dead_and_unresolvable_nodes_leave_the_rest_working(links, caplog):
    caplog.set_level(logging.DEBUG, "turnout")

    async def bootstrap(name):
        return [LOCAL] if name == "node.test" else await asyncio.Event().wait()

    async def scenario():
        async with upstreams(bootstrap=bootstrap) as manager, tcp_server() as port:
            nodes = nodes_of({"good": links["vless"]})
            with closed_port() as dead_port:
                nodes["rejected"] = replace(nodes["good"], encryption="secret-nonsense")
                nodes["dead"] = replace(nodes["good"], port=dead_port)
                nodes["lost"] = replace(nodes["good"], host="lost.test")
                await manager.apply(nodes)
                assert await echoes(manager.dialer("good"), LOCAL, port)
                reasons = {"rejected": "rejects", "dead": "refused", "lost": "no answer"}
                for name, reason in reasons.items():
                    with pytest.raises(Refused, match=reason):
                        manager.dialer(name).check(LOCAL, "tcp")
                    refused = await refusal_of(manager.dialer(name).connect([LOCAL], port))
                    assert refused.refusal is Refusal.NODE_DOWN

    uvloop.run(scenario())
    assert USER_ID not in caplog.text and "secret-nonsense" not in caplog.text


def test_the_child_follows_a_node_to_its_new_address(links):
    addresses = ["127.0.0.2"]

    async def bootstrap(name):
        return addresses

    async def scenario():
        async with upstreams({"home": links["vless-ws"]}, bootstrap=bootstrap) as manager:
            assert manager.problem("home")
            addresses.append(LOCAL)
            manager.network_changed()
            await until(lambda: manager.problem("home") is None)
            async with tcp_server() as port:
                assert await echoes(manager.dialer("home"), LOCAL, port)

    uvloop.run(scenario())


def test_a_program_on_path_that_fails_is_reported_without_secrets(links, tmp_path, monkeypatch):
    program = tmp_path / "xray"
    program.write_text(
        '#!/bin/sh\n[ "$1" = version ] && echo Xray 26.10.10 && exit\n'
        f"echo Failed to start: {USER_ID} $*\nexit 1\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    async def scenario():
        async with upstreams({"home": links["vless"]}) as manager:
            return manager.problem("home")

    assert "status 1: Failed to start: *** run -config stdin:" in uvloop.run(scenario())


def test_without_an_engine_a_node_is_down_until_one_is_installed(links, tmp_path, monkeypatch):
    (tmp_path / "xray").mkdir()
    (tmp_path / "xray" / "__init__.py").touch()

    async def scenario():
        async with tcp_server() as port, upstreams({"old": f"http://{LOCAL}:{port}"}) as manager:
            with monkeypatch.context() as patch:
                patch.chdir(tmp_path)
                patch.setenv("PATH", ".")
                patch.setattr(sys, "path", ["", str(tmp_path)])
                nodes = nodes_of({"old": f"http://{LOCAL}:{port}", "home": links["vless"]})
                await manager.apply(nodes)
            assert manager.problem("old") is None
            assert "xray extra" in manager.problem("home")
            assert "`sing-box` on PATH" in manager.problem("home")
            await manager.apply(nodes)
            assert await echoes(manager.dialer("home"), LOCAL, port)

    uvloop.run(scenario())


def test_the_child_dies_with_a_killed_daemon(links):
    script = (
        "import asyncio, sys\n"
        "from tests.upstream.peers import upstreams\n"
        "async def main():\n"
        "    async with upstreams({'home': sys.argv[1]}):\n"
        "        print(flush=True)\n"
        "        await asyncio.sleep(60)\n"
        "asyncio.run(main())"
    )
    command, root = [sys.executable, "-c", script, links["vless"]], Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as daemon:
        daemon.stdout.readline()
        (pid,) = children(daemon.pid)
        handle = os.pidfd_open(pid)
        daemon.kill()
    assert select.select([handle], [], [], 10)[0]
    os.close(handle)


@pytest.mark.skipif(os.geteuid() != 0, reason="marks need root")
def test_every_socket_carries_the_mark(links):
    async def scenario():
        before = children()
        async with upstreams(links, mark=0x7A51) as manager, tcp_server() as port:
            with ExitStack() as flows:
                for name in ("direct", *links):
                    stream = await manager.dialer(name).connect([LOCAL], port)
                    sock = flows.enter_context(stream.socket)
                    assert await exchange(sock) == b"hello"
                    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_MARK) == 0x7A51
                (pid,) = children() - before
                table = subprocess.check_output(["ss", "-tuanpeH"], text=True).splitlines()
                rows = [row for row in table if f"pid={pid}," in row]
                assert len(rows) > 2 * len(links)
                assert [row for row in rows if "fwmark:0x7a51" not in row] == []

    uvloop.run(scenario())
