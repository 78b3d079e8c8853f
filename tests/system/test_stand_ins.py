"""`dns.stand_ins`: a tunnelled name is answered at once, and its node is given the name."""

import json
import shutil
import sys

import pytest

from tests.lab.clients import REFUSED, Client, route_of
from tests.lab.machine import need
from tests.lab.plan import COVER_SITE
from tests.system.test_hidden_asker import fetch
from turnout.core.stand_ins import slot_of

NODES = ["xray", "wireguard"]
OUR_RESOLVER = COVER_SITE  # not the node's, so that the lab can tell who asked
ASK = "import socket, sys; print(socket.gethostbyname(sys.argv[1]))"


def configure(turnout, *rules, offload=True):
    gateway = {"enabled": True, "offload": offload, "lan": ["lan0"]}
    dns = {"stand_ins": True, "tunnel": [OUR_RESOLVER]}
    turnout.configure(*rules, nodes=NODES, gateway=gateway, dns=dns)


def lent_for(client, site):
    [address] = client.resolve(site.name)
    assert slot_of(address) is not None
    return address


@pytest.mark.parametrize("offload", [True, False])
def test_the_node_gets_the_name_and_nothing_is_looked_up(turnout, lab, offload):
    far, near, guarded, shared = (lab.site(f"{n}.example") for n in ("far", "near", "wg", "lan"))
    configure(turnout, f"{near.name} -> direct", f"{guarded.name} -> wireguard", offload=offload)
    turnout.start()
    client = Client(lab.host)

    lent = lent_for(client, far)
    assert not lab.dns.routes(far.name)
    assert [client.route(each) for each in (lent, *client.resolve(far.name, "AAAA"))] == [
        "xray"
    ] * 2
    assert OUR_RESOLVER not in lab.dns.resolvers(far.name)
    assert far.name in turnout("log") and lent not in turnout("log")
    explained = json.loads(turnout("explain", lent, "--json"))
    assert explained["name"] == far.name and "dns.stand_ins" in " ".join(explained["notes"])
    datagrams = client.datagrams()
    datagrams.send(lent)
    echo = datagrams.echo()
    assert (echo.sender, echo.seen.route) == (lent, "xray")
    assert OUR_RESOLVER in lab.dns.resolvers(far.name)

    assert client.resolve(guarded.name) == [guarded.v4]
    assert Client(lab.lan).resolve(shared.name) == [shared.v4]
    # The control: the lab sees a direct look-up and a direct connection.
    assert client.resolve(near.name) == [near.v4] and client.route(near.v4) == "direct"
    assert lab.dns.routes(near.name) == {"direct"} and lab.wire.to(near.v4)
    assert "direct" not in lab.dns.routes(far.name) and not lab.wire.to(lent, *far.addresses)

    forwarder = shutil.copy(sys.executable, lab.folder / "tailscaled")
    asked = lab.host.attempt("env", f"PYTHONHOME={sys.base_prefix}", forwarder, "-c", ASK, far.name)
    assert asked.stdout.strip() == far.v4


def test_new_rules_judge_a_stand_in_by_its_name_and_real_address(turnout, lab):
    names = ("stays", "freed", "barred", "listed", "moved", "owned")
    stays, freed, barred, listed, moved, owned = sites = [lab.site(f"{n}.example") for n in names]
    private = shutil.copy(need("curl"), lab.folder / "private")
    configure(turnout)
    turnout.start()
    client = Client(lab.host)
    lent = {site.name: lent_for(client, site) for site in sites}
    turnout.kill()
    turnout.start()
    with client.connect(lent[stays.name]) as kept, client.connect(lent[freed.name]) as ended:
        assert (route_of(kept), route_of(ended)) == ("xray", "xray")
        configure(
            turnout,
            *(f"{freed.name} -> direct", f"{moved.name} -> wireguard", "process:private -> direct"),
            *(f"{barred.v4} -> block", f"{listed.v4} -> direct"),
        )
        turnout("reload")
        assert (route_of(kept), route_of(ended)) == ("xray", REFUSED)
        assert stays.name in turnout("flows")
    routes = [client.route(lent[site.name]) for site in sites]
    assert routes == ["xray", "direct", REFUSED, "direct", "wireguard", "xray"]
    assert fetch(lab, private, lent[owned.name]) == "direct"
    assert "direct" in lab.dns.routes(freed.name)
    assert client.resolve(stays.name) == [stays.v4]  # an address rule could take it now

    configure(turnout, f"{moved.name} -> wireguard", "process:private -> direct")
    turnout("reload")
    assert fetch(lab, private, lent[owned.name]) == "direct"
    assert fetch(lab, need("curl"), lent[moved.name]) == "wireguard"
    assert fetch(lab, need("curl"), lent[stays.name]) == "xray"
    for site in (stays, barred, moved):
        assert "direct" not in lab.dns.routes(site.name) and not lab.wire.to(*site.addresses)
    assert not lab.wire.to(*lent.values())
