"""Look-ups by way of the real nss-resolve and systemd-resolved take their own program's route."""

import shutil
import socket
import sys

import pytest

from tests.lab.machine import need
from tests.lab.plan import TUNNEL_RESOLVER
from tests.lab.resolved import start_resolved
from tests.waiting import eventually
from turnout.apps.resolved_linux import VARLINK_SOCKET

HOLD = f"""
import socket, time
held = socket.socket(socket.AF_UNIX)
held.connect({VARLINK_SOCKET!r})
print("connected", flush=True)
time.sleep(600)
"""
SLOW_PORT = 5300


@pytest.fixture
def work(lab):
    return shutil.copy(need("getent"), lab.folder / "work")


def serve(turnout, lab, *rules, setting="", **settings):
    start_resolved(lab, setting)
    for _ in range(200):  # as on a desktop, the kernel's table takes several reads
        lab.host.socket(socket.AF_UNIX)
    turnout.serve("gateway", *rules, mode="inclusive", gateway={"offload": True}, **settings)
    eventually(lambda: lab.host.run("resolvectl", "dns", "turnout0").split(":")[1].strip(), "claim")


def asked_by(lab, name, *command):
    """The routes by which a new name reached a resolver, when the command looked it up."""
    site = lab.site(name)
    assert site.v4 in lab.host.run(*command, name)
    return lab.dns.routes(name)


def hold_connection(lab, *launcher):
    log = lab.folder / "held.log"
    log.write_text("")
    return lab.host.spawn(*launcher, sys.executable, "-c", HOLD, log=log, ready=log.read_text)


@pytest.mark.parametrize("rule", ["app:work", "process:work", "user:nobody"])
def test_a_work_app_takes_only_its_own_look_ups(turnout, lab, work, rule):
    serve(turnout, lab, f"{rule} not private")
    as_nobody = (need("setpriv"), "--reuid=65534", "getent")
    command = as_nobody if rule.startswith("user:") else (work,)
    for number in range(3):
        assert asked_by(lab, f"shop{number}.example", "getent", "ahosts") == {"direct"}
        assert asked_by(lab, f"office{number}.example", *command, "ahosts") == {"xray"}
    assert not lab.wire.shows("office")
    assert "cannot tell" not in turnout.output


def test_exec_decides_its_commands_look_ups(turnout, lab):
    serve(turnout, lab)
    site = lab.site("office.example")
    assert site.v4 in turnout("exec", "--via", "tunnel", "--", "getent", "ahosts", site.name)
    assert lab.dns.routes(site.name) == {"xray"}


def test_resolved_does_not_keep_one_programs_answer_for_another(turnout, lab, work):
    serve(turnout, lab, "app:work not private")
    outside, inside = lab.site("wiki.example"), lab.site()
    lab.dns.set("wiki.example", "A", inside.v4, route="xray")
    for program, site in (("getent", outside), (work, inside)) * 2:
        assert lab.host.run(program, "ahostsv4", "wiki.example").split()[0] == site.v4
    # Nor that a name has no address.
    lab.dns.set("hidden.example", "A", inside.v4, route="xray")
    assert lab.host.attempt("getent", "ahostsv4", "hidden.example").returncode
    assert inside.v4 in lab.host.run(work, "ahostsv4", "hidden.example")


def test_an_idle_direct_client_does_not_vouch_for_other_askers(turnout, lab, work):
    serve(turnout, lab, "app:work not private")
    hold_connection(lab)
    assert asked_by(lab, "varlink.example", work, "ahosts") == {"xray"}
    assert asked_by(lab, "bus.example", "resolvectl", "query") == {"xray"}
    assert asked_by(lab, "apart.example", need("unshare"), "-n", work, "ahosts") == {"xray"}
    stub = shutil.copy(need("dig"), lab.folder / "work")
    assert asked_by(lab, "stub.example", stub, "@127.0.0.53") == {"xray"}
    assert asked_by(lab, "shop.example", "getent", "ahosts") == {"direct"}


def test_a_listener_on_another_port_leaves_the_asker_unknown(turnout, lab):
    serve(turnout, lab, "app:work not private", setting="DNSStubListenerExtra=127.0.0.1:5300")
    hold_connection(lab)
    stub = shutil.copy(need("dig"), lab.folder / "work")
    assert asked_by(lab, "office.example", stub, "@127.0.0.1", "-p5300") == {"xray"}


def test_a_blocked_app_gets_no_answer_and_denies_the_others_none(turnout, lab, work):
    serve(turnout, lab, "app:work -> block", "user:nobody -> block")
    site = lab.site("ads.example")
    assert lab.host.attempt(work, "ahosts", site.name).returncode
    assert not lab.dns.routes(site.name)
    hold_connection(lab, need("setpriv"), "--reuid=65534")
    assert asked_by(lab, "shop.example", "getent", "ahosts") == {"direct"}


def start_slow_look_up(turnout, lab, *command):
    """Returns a program that waits for the tunnel's resolver, which is silent."""
    silent = lab.internet.socket(socket.AF_INET, socket.SOCK_DGRAM)
    silent.bind((TUNNEL_RESOLVER, SLOW_PORT))
    serve(turnout, lab, "app:work not private", dns={"tunnel": [f"{TUNNEL_RESOLVER}:{SLOW_PORT}"]})
    waiting = lab.host.spawn(
        *command, "office.example", log=lab.folder / "work.log", ready=lambda: True
    )
    while b"office" not in silent.recv(512):
        pass
    return waiting


def test_an_abandoned_bus_look_up_stops_counting(turnout, lab):
    waiting = start_slow_look_up(turnout, lab, "resolvectl", "query")
    waiting.kill()
    waiting.wait()
    assert asked_by(lab, "shop.example", "getent", "ahosts") == {"direct"}


def test_a_slow_look_up_by_the_work_app_does_not_take_the_others(turnout, lab, work):
    waiting = start_slow_look_up(turnout, lab, work, "ahosts")
    assert asked_by(lab, "shop.example", "getent", "ahosts") == {"direct"}
    assert waiting.poll() is None
    assert not lab.wire.shows("office")


def test_under_mixed_load_no_name_of_the_work_app_is_asked_directly(turnout, lab, work):
    serve(turnout, lab, "app:work not private")
    script = """
        ask() { for n in $(seq 60); do "$1" ahosts "$2$n.example"; done; }
        ask getent shop & ask getent news & ask "$1" office & wait
    """
    lab.host.run("sh", "-c", script, "-", work)
    assert all(lab.dns.routes(f"office{n}.example") == {"xray"} for n in range(1, 61))


def test_many_direct_look_ups_at_once_all_go_direct(turnout, lab):
    serve(turnout, lab, "app:work not private")
    script = 'for p in a b c d; do for n in $(seq 40); do getent ahosts "$p$n.example"; done & done'
    lab.host.run("sh", "-c", f"{script}; wait")
    asked = [each for each in lab.dns.questions if each.name.endswith(".example")]
    assert len({each.name for each in asked}) == 160
    assert [each.name for each in asked if each.seen.route != "direct"] == []
