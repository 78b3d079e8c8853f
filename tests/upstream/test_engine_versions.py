"""Which engine carries a node, when those installed are old, slow, broken or replaced.

The `xray` on PATH is a script that reports a version, and otherwise runs the real bindings.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import pytest
import uvloop

from tests.sing_box_server import folder_with_sing_box
from tests.upstream.peers import LOCAL, echoes, nodes_of, refusal_of, tcp_server, upstreams
from tests.upstream.test_xray import children
from tests.waiting import until
from tests.xray_server import USER_ID
from turnout.config.loader import parse_config
from turnout.core.protocols import Refusal
from turnout.engines import xray
from turnout.nodes.links import parse_link
from turnout.service.install import unfit_engines
from turnout.upstream import manager
from turnout.upstream.engine import builds, pool, xray_child
from turnout.upstream.engine.installed import engine_for, lacking_engine, unusable_nodes
from turnout.upstream.engine.sing_box_child import SING_BOX

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at children in /proc")

RUN = "import sys, xray; xray.startFromJSON(sys.stdin.read())"
GECKO = parse_link("hy2://secret@a.test?obfs=gecko&obfs-password=x")
TUIC = f"tuic://{USER_ID}:secret@a.test"


@pytest.fixture
def folder(links, tmp_path, monkeypatch):
    """The only one on PATH. The server of `links` is running by now."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def no_bindings(folder, monkeypatch):
    monkeypatch.setattr(xray_child, "_find_bindings", lambda: None)


def install(folder, version_script, name="xray"):
    new = folder / "new"
    new.write_text(
        f'#!/bin/sh\nif [ "$1" = version ]; then {version_script}; exit; fi\n'
        f"exec {sys.executable} -c '{RUN}'\n"
    )
    new.chmod(0o755)
    new.replace(folder / name)


def scripts_running():
    return sum(RUN in Path(f"/proc/{pid}/cmdline").read_text() for pid in children())


async def carries(upstream):
    await until(lambda: upstream.problem("home") is None)
    async with tcp_server() as port:
        return await echoes(upstream.dialer("home"), LOCAL, port)


@pytest.mark.parametrize(
    ("script", "expected_runs"),
    [("echo 'Xray 26.6.1 (Xray)'", 1), ("echo 'Xray 25.12.8 (Xray)'", 0), ("echo what", 0)],
)
def test_xray_on_path_is_preferred_only_if_it_honours_all(links, folder, script, expected_runs):
    install(folder, script)

    async def scenario():
        async with upstreams({"home": links["vless-ws"]}) as upstream:
            assert await carries(upstream)
            assert scripts_running() == expected_runs

    uvloop.run(scenario())


def test_an_old_xray_leaves_to_sing_box_what_it_can_and_the_rest_is_refused(
    links, folder, no_bindings, monkeypatch
):
    install(folder, "echo Xray 25.12.8")
    (folder / "more").mkdir()
    monkeypatch.setenv("PATH", str(folder_with_sing_box(folder / "more")), prepend=os.pathsep)

    async def scenario():
        async with upstreams({"home": links["vless"], "pinned": links["vless-ws"]}) as upstream:
            assert await carries(upstream)
            assert upstream.dialer("home").describe().endswith("sing-box")
            refused = await refusal_of(upstream.dialer("pinned").connect([LOCAL], 9))
            assert refused.refusal is Refusal.NODE_DOWN
            assert scripts_running() == 0
            return upstream.problem("pinned")

    problem = uvloop.run(scenario())
    assert all(part in problem for part in ("Xray 25.12.8", "certificate pins", "26.6.1 or later"))


def test_a_slow_answer_brings_the_node_up_late(links, folder, no_bindings, monkeypatch):
    monkeypatch.setattr(manager, "SLOW_START", 0)
    install(folder, f"until [ -e {folder}/go ]; do /bin/sleep 0.02; done; echo Xray 26.6.1")

    async def scenario():
        async with upstreams({"home": links["vless"]}) as upstream:
            assert "has not told its version yet" in upstream.problem("home")
            (folder / "go").touch()
            assert await carries(upstream)

    uvloop.run(scenario())


def test_a_failure_to_answer_is_tried_again_without_a_reload(
    links, folder, no_bindings, monkeypatch
):
    monkeypatch.setattr(manager, "FIRST_VERSION_RETRY", 0.05)
    install(folder, f"[ -e {folder}/go ] && echo Xray 26.6.1")

    async def scenario():
        async with upstreams({"home": links["vless"]}) as upstream:
            await until(lambda: "fails to tell its version" in upstream.problem("home"))
            (folder / "go").touch()
            assert await carries(upstream)

    uvloop.run(scenario())


def test_a_hung_program_is_ended(folder, no_bindings, monkeypatch):
    monkeypatch.setattr(builds, "START_TIMEOUT", 0.1)
    install(folder, "/bin/sleep 1000")
    assert "fails to tell its version" in lacking_engine(GECKO)


@pytest.mark.parametrize("change", ["downgrade", "removal"])
def test_the_bindings_take_over_from_a_program_that_changed(links, folder, change):
    install(folder, "echo Xray 26.6.1")

    async def scenario():
        before = children()
        async with upstreams({"home": links["vless-ws"]}) as upstream:
            assert await carries(upstream)
            (child,) = children() - before
            assert scripts_running() == 1
            if change == "removal":
                (folder / "xray").unlink()
            else:
                install(folder, "echo Xray 25.12.8")
            os.kill(child, signal.SIGKILL)
            await until(lambda: upstream.problem("home"))
            assert await carries(upstream)
            assert scripts_running() == 0

    uvloop.run(scenario())


def test_a_reload_follows_a_downgrade_and_an_upgrade(links, folder, no_bindings):
    install(folder, "echo Xray 26.6.1")

    async def scenario():
        home = {"home": links["vless-ws"]}
        async with upstreams(home) as upstream:
            install(folder, "echo Xray 25.12.8")
            await upstream.apply(nodes_of(home))
            assert "25.12.8" in str(await refusal_of(upstream.dialer("home").connect([LOCAL], 9)))
            install(folder, "echo Xray 26.7.28")
            await upstream.apply(nodes_of(home))
            assert await carries(upstream)

    uvloop.run(scenario())


def test_other_bindings_are_started_to_learn_their_xray(folder, monkeypatch):
    """The pinned ones, without their record, also show that the version on file is true."""
    (folder / "xray").symlink_to(xray_child._find_bindings())
    monkeypatch.setattr(xray_child, "_find_bindings", lambda: folder / "xray")
    before = children()
    assert engine_for(GECKO) is xray_child.XRAY_BINDINGS
    assert xray_child._bindings_build(folder / "xray").version == xray_child.PINNED_VERSION
    assert f"xray_core-{metadata.version('Xray-core')}.dist-info" == xray_child.PINNED_BINDINGS
    assert children() == before


def test_old_bindings_are_refused(folder, monkeypatch):
    (folder / "xray").mkdir()
    started = "def startFromJSON(_): print('core: Xray 25.3.6 started', flush=True)\n"
    (folder / "xray" / "__init__.py").write_text(started)
    monkeypatch.syspath_prepend(folder)
    assert "Xray 25.3.6 in the bindings is too old" in lacking_engine(GECKO)


@pytest.mark.parametrize(
    ("version", "link", "reason"),
    [
        ("1.13.21", "hy2://secret@a.test?obfs=gecko&obfs-password=x", "install 1.14.0 or later"),
        ("unknown", f"{TUIC}?ech=AAEC", "no version to vouch for ECH"),
    ],
)
def test_sing_box_is_held_to_its_version(folder, no_bindings, version, link, reason):
    install(folder, f"echo sing-box version {version}; echo Tags: with_quic", "sing-box")
    assert engine_for(parse_link(TUIC)) is SING_BOX
    assert reason in lacking_engine(parse_link(link))


def test_installing_the_service_judges_the_engines_on_its_path(folder, no_bindings):
    install(folder, "echo Xray 26.6.1")
    (other := folder / "service").mkdir()
    install(other, "echo Xray 26.3.27")
    assert unusable_nodes({"home": GECKO}) == {}
    config = parse_config("nodes: {home: 'hy2://secret@a.test'}", folder / "config.yaml")
    advice, _ = unfit_engines(config, str(other))
    assert all(part in advice for part in ("node home", "Xray 26.3.27", "26.6.1 or later"))


@pytest.mark.parametrize(
    ("installed", "down"), [(None, ["a", "b"]), ("xray", ["b"]), ("sing-box", [])]
)
def test_only_an_engine_that_a_node_needs_is_missed(folder, no_bindings, installed, down):
    if installed:
        script = "echo Xray 26.6.1; echo sing-box version 1.12.0; echo Tags: with_quic with_utls"
        install(folder, script, installed)
    text = f"nodes: {{a: 'trojan://secret@192.0.2.1:443', b: '{TUIC}'}}"
    advice = list(unfit_engines(parse_config(text, folder / "config.yaml"), str(folder)))
    assert [line.split()[4] for line in advice[:-1]] == down
    assert advice[-1:] == ([f"The service's PATH is {folder}."] if down else [])


def test_a_reload_does_not_choose_for_the_reserve_on_the_event_loop(no_bindings, monkeypatch):
    count, threads = manager.MAX_EAGER_NODES + 5, []
    links = {f"n{n}": f"trojan://secret@{LOCAL}:{n + 1}" for n in range(count)}

    def noting(*target, wait):
        threads.append(threading.current_thread())
        return engine_for(*target, wait=wait)

    async def scenario():
        async with upstreams(links) as upstream:
            upstream.dialer("n0")  # from now on the reserve is in demand
            monkeypatch.setattr(pool, "engine_for", noting)
            await upstream.apply(nodes_of(links))

    uvloop.run(scenario())
    assert threads and threading.current_thread() not in threads


def test_xray_itself_refuses_a_config_for_a_later_version():
    config = xray.with_minimum({"outbounds": [{"protocol": "blackhole"}]})
    config["version"]["min"] = "99.1.1"
    command = [sys.executable, "-c", RUN]
    assert (
        subprocess.run(command, input=json.dumps(config), text=True, timeout=120).returncode == 23
    )
