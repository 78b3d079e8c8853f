"""Switching the gateway and the kill switch live, on trial, and pausing."""

import pytest

from tests.lab.clients import REFUSED, Client, route_of
from tests.lab.machine import need, need_tun
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def _gateway_parts():
    need("nft")
    need_tun()


def is_shut(lab, machine, site):
    """Whether datagrams for the site stay off the wire."""
    lab.wire.forget()
    datagrams = Client(machine).datagrams()
    for address in site.addresses:
        datagrams.send(address)
    return not lab.wire.to(*site.addresses)


def test_the_gateway_and_the_kill_switch_come_and_go_without_a_restart(turnout, lab):
    site, bank, before = lab.site(), lab.site(), lab.host.state()
    proxied = turnout.serve("socks", bank.v4).connect(site.v4)
    program = Client(lab.host)
    assert program.route(site.v4) == "direct"

    assert "every program" in turnout("gateway", "on")
    assert (program.route(site.v4), program.route(bank.v4)) == ("xray", "direct")
    turnout("kill-switch", "on")
    assert turnout.status()["kernel"]["guard"]
    turnout("gateway", "off")
    assert is_shut(lab, lab.host, site) and program.route(bank.v4) == "direct"
    turnout("kill-switch", "off")

    assert not is_shut(lab, lab.host, site)
    assert lab.host.state() == before
    assert route_of(proxied) == "xray"


def test_lockdown_ends_the_direct_flows_that_are_open(turnout, lab):
    bank = lab.site()
    client = turnout.serve("gateway", bank.v4, gateway={"offload": True})
    connection = client.connect(bank.v4)
    assert route_of(connection) == "direct"
    turnout("kill-switch", "lockdown")
    assert route_of(connection) == client.route(bank.v4) == REFUSED
    assert "lockdown" in turnout("log")


def test_a_switch_on_trial_is_undone_unless_confirmed(turnout, lab):
    site, program = lab.site(), Client(lab.host)
    turnout.serve("socks")
    text = turnout.config.read_text()

    tried = turnout.attempt("gateway", "on", "--revert-after", "1s")
    assert "turnout confirm" in tried.stderr and "every program" in tried.stdout
    eventually(lambda: "not confirmed" in turnout.output, "the switch is undone")
    assert program.route(site.v4) == "direct" and turnout.config.read_text() == text
    assert turnout.attempt("confirm").returncode == 2

    turnout("gateway", "on", "--revert-after", "1h")
    turnout("st", "add", "bank.example")
    assert program.route(site.v4) == "xray" and turnout.status()["reverts_at"]
    turnout("confirm")
    assert turnout.status()["reverts_at"] is None
    assert "enabled: true" in turnout.config.read_text()


@pytest.mark.parametrize("offload", [True, False])
def test_a_pause_frees_this_machine_alone(turnout, lab, offload):
    site, guests_site = lab.site("www.news.example"), lab.site("www.guest.example")
    gateway = {"offload": offload, "lan": ["lan0"]}
    client, guest = turnout.serve("gateway", gateway=gateway, kill_switch="on"), Client(lab.lan)

    assert "unprotected" in turnout.attempt("pause", "5m").stderr
    opened = client.connect(site.name)
    assert route_of(opened) == "direct" and lab.dns.routes(site.name) == {"direct"}
    assert guest.route(guests_site.name) == guest.route(site.v4) == "xray"
    assert lab.dns.routes(guests_site.name) == {"xray"} and not lab.wire.to(guests_site.v4)

    turnout("resume")
    assert (route_of(opened), client.route(site.v4)) == (REFUSED, "xray")


def test_a_pause_ends_by_itself_and_with_a_crash(turnout, lab):
    site = lab.site()
    client = turnout.serve("gateway", gateway={"offload": True}, kill_switch="on")
    turnout("pause", "1s")
    eventually(lambda: "the pause is over" in turnout.output, "the pause ends")
    assert client.route(site.v4) == "xray"

    turnout("pause", "1h")
    assert not is_shut(lab, lab.host, site)
    turnout.kill()
    assert is_shut(lab, lab.host, site)


def test_down_stops_a_daemon_that_is_stuck_or_has_another_state_folder(turnout, lab):
    before = lab.host.state()
    turnout.serve("gateway", kill_switch="lockdown")
    turnout.env["TURNOUT_STATE"] = str(lab.folder / "elsewhere")
    with turnout.frozen():
        assert "Stopped the daemon" in turnout("down")
    assert lab.host.state() == before
    assert "No daemon" in turnout("down")


@pytest.mark.parametrize("duration", ["5", "soon", "0s", "2d"])
def test_an_unclear_duration_is_refused(turnout, duration):
    assert turnout.attempt("pause", duration).returncode == 2
