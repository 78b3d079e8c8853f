"""Look-ups through a forwarder that hides which app asks, as macOS's resolver does."""

import json
import shutil
import socket

import dns.rcode
import dns.reversename
import pytest

from tests.lab import plan
from tests.lab.clients import REFUSED, Client, SocksClient
from tests.lab.machine import need, need_tun
from tests.lab.plan import Seen
from tests.system.test_mac_gateway import PEER
from tests.system.test_mac_gateway import start as start_mac
from tests.waiting import eventually
from turnout.core.stand_ins import SLOTS, addresses_at, slot_of

FORWARDER = "127.0.0.2", 5300


def behind_forwarder(lab, server=plan.ROUTER.v4, at=FORWARDER):
    """A client whose queries dnsmasq passes on."""
    log = lab.folder / f"dnsmasq-{at[1]}.log"
    lab.host.spawn(
        *(need("dnsmasq"), "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"),
        *("--bind-interfaces", f"--listen-address={at[0]}", f"--port={at[1]}"),
        *(f"--server={server}",),
        log=log,
        ready=lambda: "started" in log.read_text(),
    )
    client = Client(lab.host)
    client.resolver = at
    return client


def fetch(lab, program, address):
    host = f"[{address}]" if ":" in address else address
    done = lab.host.attempt(program, "-sf", "-m", "20", f"http://{host}/")
    return Seen.parse(done.stdout.encode()).route if done.returncode == 0 else REFUSED


@pytest.mark.parametrize("system", ["linux", "linux without offload", "mac"])
def test_each_name_is_asked_by_the_route_of_the_app_that_connects(turnout, lab, system):
    secret, public, listed, barred = (
        lab.site(f"{name}.example") for name in ("secret", "public", "listed", "barred")
    )
    private = shutil.copy(need("curl"), lab.folder / "private")
    rules = "process:private", f"{listed.v4} -> tunnel", f"{barred.v4} -> block"
    gateway = {"enabled": True, "offload": system == "linux"}
    turnout.configure(*rules, mode="inclusive", gateway=gateway)
    if system == "mac":
        need_tun()
        for link in ("all", "default", "eth0"):
            lab.host.sysctl(f"net/ipv4/conf/{link}/rp_filter", 0)
        start_mac(lab, turnout)
    else:
        turnout.start()
    client = behind_forwarder(lab, PEER if system == "mac" else plan.ROUTER.v4)

    for kind in ("A", "AAAA"):
        [hidden], [plain] = client.resolve(secret.name, kind), client.resolve(public.name, kind)
        assert None not in (slot_of(hidden), slot_of(plain))
        assert fetch(lab, private, hidden) == "xray"
        assert client.route(plain) == "direct"
        datagrams = client.datagrams()
        datagrams.send(plain)
        echo = datagrams.echo()
        assert (echo.sender, echo.seen.route) == (plain, "direct")
        assert echo.seen.destination in public.addresses
        if system != "mac":
            assert lab.host.attempt("ping", "-c1", "-W20", plain).returncode == 0
    assert not client.query(public.name, "HTTPS").answer
    reverse = dns.reversename.from_address(plain).to_text(omit_final_dot=True)
    assert client.query(reverse, "PTR").rcode() == dns.rcode.NXDOMAIN
    assert not lab.dns.routes(reverse)
    assert (lab.dns.routes(secret.name), lab.dns.routes(public.name)) == ({"xray"}, {"direct"})
    # The control: no flow follows a TXT query, so it takes the tunnel, and the lab sees that.
    client.query(public.name, "TXT")
    assert lab.dns.routes(public.name) == {"direct", "xray"}

    assert (client.route(listed.name), client.route(barred.name)) == ("xray", REFUSED)
    assert client.route("missing.example") == REFUSED
    lab.dns.set("printer.lan", "A", "192.168.77.7")
    assert client.resolve("printer.lan") == ["192.168.77.7"]
    assert public.name in turnout("log") and plain not in turnout("log")
    assert json.loads(turnout("explain", plain, "--json"))["name"] == public.name
    turnout("pause", "1m")
    assert client.route(plain) == "direct"
    assert not lab.wire.to(hidden, plain, *secret.addresses)


def test_a_stand_in_keeps_its_name_after_a_crash_and_never_leaves(turnout, lab):
    first, second = lab.site("first.example"), lab.site("second.example")
    visible = turnout.serve("gateway", "process:private", mode="inclusive", kill_switch="on")
    assert visible.resolve(first.name) == [first.v4]
    client = behind_forwarder(lab)
    [lent] = client.resolve(first.name)
    unknown, _ = addresses_at((slot_of(lent) + SLOTS // 2) % SLOTS)
    assert client.route(unknown) == REFUSED
    assert "no known name" in turnout("log")

    turnout.kill()
    client.datagrams().send(lent)
    turnout.configure(mode="inclusive", gateway={"enabled": True}, kill_switch="on")
    turnout.start()
    assert client.resolve(second.name) == [second.v4]
    datagrams = client.datagrams()
    datagrams.send(lent)
    assert datagrams.echo().seen.destination in first.addresses
    assert client.route(lent) == "direct"
    assert lab.wire.to(first.v4) and not lab.wire.to(lent, unknown)


def test_an_upstream_forwarder_gets_stand_ins_only_while_they_lead_somewhere(turnout, lab):
    public, shared, late = (lab.site(f"{name}.example") for name in ("public", "shared", "late"))
    client = behind_forwarder(lab)
    turnout.serve(
        "gateway", "process:private", mode="inclusive", dns={"direct": ["127.0.0.2:5300"]}
    )
    [lent] = client.resolve(public.name)
    assert slot_of(lent) is not None and client.route(lent) == "direct"
    assert lab.dns.routes(public.name) == {"direct"}

    with lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM) as for_the_lan:
        for_the_lan.bind((plan.HOST.v4, 53))
        eventually(lambda: client.resolve(shared.name) == [shared.v4], "the listener is noticed")

    turnout("gateway", "off")
    client = behind_forwarder(lab, "127.0.0.1#1053", at=("127.0.0.2", 5301))
    assert client.resolve(late.name) == [late.v4] and lab.dns.routes(late.name) == {"xray"}
    assert SocksClient(lab.host).route(lent) == "direct"
    assert not lab.wire.to(lent)
