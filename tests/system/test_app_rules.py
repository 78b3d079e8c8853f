"""Rules about programs, `exec` and `portal`, with real processes."""

import json
import os
import shutil
import sys

import pytest

from tests.lab.clients import REFUSED, route_of
from tests.lab.machine import need
from tests.lab.plan import ROUTER, Port, Seen
from tests.lab.program import PROGRAM
from tests.waiting import eventually

OFFLOAD = {"offload": True}
SEND_AND_EXIT = (
    "import socket, sys; socket.socket(type=socket.SOCK_DGRAM).sendto(b'?', (sys.argv[1], 4000))"
)


def copy(lab, program, name):
    return shutil.copy(need(program), lab.folder / name)


def fetch(lab, *command, host):
    done = lab.host.attempt(*command, "-sf", "-m", "5", f"http://{host}/")
    return Seen.parse(done.stdout.encode()).route if done.returncode == 0 else REFUSED


@pytest.mark.parametrize("ingress", ["gateway", "socks", "connect"])
def test_apps_and_users_on_every_way_in(turnout, lab, ingress):
    site, game = lab.site(), copy(lab, "curl", "game")
    launcher, shell = copy(lab, "dash", "launcher"), copy(lab, "dash", "solo")
    turnout.serve(ingress, "app:game", "app:launcher", "process:solo", "user:nobody -> block")
    proxy = {"socks": ["-xsocks5h://127.0.0.1:1080"], "connect": ["-xhttp://127.0.0.1:8080"]}
    options, starts = proxy.get(ingress, []), ("-c", 'curl "$@"; exit $?', "-")
    as_nobody = (need("setpriv"), "--reuid=65534", "curl")

    assert fetch(lab, game, *options, host=site.v4) == "direct"
    assert fetch(lab, "curl", *options, host=site.v4) == "xray"
    assert fetch(lab, launcher, *starts, *options, host=site.v4) == "direct"
    assert fetch(lab, shell, *starts, *options, host=site.v4) == "xray"
    assert fetch(lab, *as_nobody, *options, host=site.v4) == REFUSED
    assert "for game" in turnout("log")
    assert json.loads(turnout("explain", site.v4, "--app", game, "--json"))["rule"] == 1


def test_a_tunnel_only_app_leaks_neither_names_nor_parting_datagrams(turnout, lab):
    secret, public, parting = lab.site("secret.example"), lab.site("public.example"), lab.site()
    private, stub = copy(lab, "curl", "private"), copy(lab, "dig", "dnsmasq")
    python = os.path.basename(os.path.realpath(sys.executable))
    rules = "app:private", f"process:{python} udp port:{Port.ECHO:d}"
    turnout.serve("gateway", *rules, mode="inclusive", gateway=OFFLOAD)

    assert fetch(lab, private, host=secret.name) == "xray"
    assert fetch(lab, "curl", host=public.name) == "direct"
    assert (lab.dns.routes(secret.name), lab.dns.routes(public.name)) == ({"xray"}, {"direct"})
    # A forwarder hides who asked, so a query that no flow will follow takes the tunnel.
    lab.host.run(stub, "+short", "relayed.example", "MX")
    assert lab.dns.routes("relayed.example") == {"xray"}
    assert "asker is unknown" in turnout("explain", public.name)

    assert lab.host.attempt("ping", "-c1", "-W5", public.v4).returncode == 0
    with turnout.frozen():  # so that the sender is surely gone when its owner is sought
        lab.host.run(sys.executable, "-c", SEND_AND_EXIT, parting.v4)
    eventually(lambda: parting.v4 in turnout("log"), "the datagram is judged")
    assert not lab.wire.to(parting.v4, *secret.addresses)


def test_a_new_app_rule_ends_only_that_apps_flows(turnout, lab):
    site = lab.site()
    client = turnout.serve("gateway", mode="inclusive", gateway=OFFLOAD)
    ours = client.connect(site.v4)
    turnout("st", "add", "app:curl")
    with turnout.frozen():
        assert route_of(ours) == "direct"
    turnout("st", "add", f"process:{os.path.realpath(sys.executable)}")
    assert (route_of(ours), client.route(site.v4)) == (REFUSED, "xray")


def test_exec_outranks_the_rules_for_one_command_even_across_a_restart(turnout, lab):
    bank, news = lab.site("www.bank.example"), lab.site("www.news.example")
    client = turnout.serve("gateway", "bank.example", gateway=OFFLOAD, kill_switch="on")

    def via(action, host):
        done = turnout.attempt("exec", "--via", action, "--", "curl", "-sfm5", f"http://{host}/")
        return Seen.parse(done.stdout.encode()).route if done.returncode == 0 else REFUSED

    assert client.route(bank.name) == "direct"
    assert [via(each, bank.name) for each in ("tunnel", "block")] == ["xray", REFUSED]
    assert via("direct", news.name) == "direct" and lab.dns.routes(news.name) == {"direct"}
    assert turnout.attempt("exec", "--via", "tunnel", "--", "sh", "-c", "exit 7").returncode == 7
    assert turnout.attempt("exec", "--via", "nowhere", "--", "true").returncode == 2
    eventually(lambda: turnout.status()["kernel"]["bypass_addresses"], "the bypass is back")

    go, log = lab.folder / "go", lab.folder / "exec.log"
    script = f"echo waiting; until [ -e {go} ]; do sleep 0.05; done; curl -s http://{bank.v4}/"
    command = PROGRAM, "exec", "--via", "tunnel", "--", "sh", "-c", script
    waiting = lab.host.spawn(*command, env=turnout.env, log=log, ready=log.read_text)
    turnout.kill()
    turnout.start()
    go.touch()
    assert waiting.wait(20) == 0
    assert Seen.parse(log.read_bytes().removeprefix(b"waiting\n")).route == "xray"


def test_what_a_command_left_running_keeps_its_route_across_a_restart(turnout, lab):
    site, go, seen = lab.site(), lab.folder / "go", lab.folder / "seen"
    client = turnout.serve("gateway", mode="inclusive", nodes=["socks"], gateway=OFFLOAD)
    script = f"until [ -e {go} ]; do sleep 0.05; done; curl -s http://{site.v4}/ >{seen}"
    detach = f"setsid -f sh -c '{script}' >/dev/null 2>&1"
    turnout("exec", "--via", "tunnel", "--", "sh", "-c", detach)
    record = turnout.state / "exec.json"
    eventually(lambda: json.loads(record.read_bytes())["detached"] != [[]], "it is written down")
    turnout.kill()
    turnout.start()
    go.touch()
    line = eventually(lambda: seen.exists() and seen.read_bytes(), "it has connected")
    assert (Seen.parse(line).route, client.route(site.v4)) == ("socks", "direct")


@pytest.mark.parametrize("gateway", [True, False])
def test_the_portal_admits_its_browser_alone_and_ends_by_itself(turnout, lab, gateway):
    login, other = lab.site("login.hotel.example"), lab.site()
    turnout.configure(gateway={"enabled": gateway}, kill_switch="lockdown")
    turnout.start()
    lab.host.set_resolvers(ROUTER.v4)
    browser, log = lab.folder / "browser", lab.folder / "portal.log"
    browser.write_text('#!/bin/sh\ncurl -sm5 "$1" && exec sleep 60\n')
    browser.chmod(0o755)

    command = PROGRAM, "portal", f"http://{login.name}/", "--browser", browser, "--for", "3s"
    portal = lab.host.spawn(
        *command, env=turnout.env, log=log, ready=lambda: login.v4 in log.read_text()
    )
    assert lab.wire.to(login.v4) and lab.dns.routes(login.name) == {"direct"}
    lab.host.attempt("curl", "-sm0.3", f"http://{other.v4}/")
    assert not lab.wire.to(other.v4)

    assert portal.wait(20) == 0
    eventually(lambda: not turnout.status()["warnings"], "the portal is closed")
