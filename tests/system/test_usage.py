"""The lasting totals against real traffic, whichever part carries it."""

import json
import signal

import pytest

from tests.lab.clients import Client, route_of
from tests.lab.machine import need
from tests.waiting import eventually
from turnout.control import routes
from turnout.control.client import ControlClient
from turnout.control.messages import UsageQuery

MEGABYTE = 1 << 20


@pytest.fixture
def api(turnout):
    return ControlClient(turnout.state / "control.sock")


def megabytes(api, by):
    """Tunnelled and direct, by name. Headers and greetings are rounded away."""
    rows = api.call(routes.USAGE_TOTALS, UsageQuery(by, "1d")).rows
    found = {row.name: (row.tunnelled // MEGABYTE, row.direct // MEGABYTE) for row in rows}
    return {name: counts for name, counts in found.items() if any(counts)}


def test_every_carrier_is_counted_once_across_restarts(turnout, lab, api):
    bypassed, handed, linked, relayed, native = (lab.site() for _ in range(5))
    lab.host.run(need("nft"), "add table inet t; add chain inet t c; add rule inet t c ct mark 1")
    mac = lab.lan.run("cat", "/sys/class/net/eth0/address").strip()
    rules = bypassed.v4, "port:7 -> block", handed.v4, native.v4, f"{relayed.v4} -> socks"
    proxied = turnout.serve(
        "socks",
        *rules,
        nodes=["wireguard", "socks"],
        gateway={"enabled": True, "offload": True, "lan": ["lan0"]},
        devices={"tablet": mac},
    )
    for site in (bypassed, handed, linked, relayed):
        Client(lab.lan).bulk(site.v4, MEGABYTE)
    proxied.bulk(native.v4, MEGABYTE)
    lasting = Client(lab.lan).connect(bypassed.v4)
    assert {route_of(lasting) for _ in range(100)} == {"direct"}  # over 10 kB, with the headers

    devices = {"tablet": (4, 4), "this machine": (0, 2)}
    turnout.stop()  # nobody has looked yet
    stored = json.loads(turnout("usage", "--json"))
    assert [(row["name"], row["bytes"] // MEGABYTE) for row in stored["rows"]] == [
        ("tablet", 8),
        ("this machine", 2),
    ]
    for how in (signal.SIGKILL, None):
        turnout.start()
        assert route_of(lasting) == "direct"
        assert megabytes(api, "device") == devices
        if how:
            turnout.stop(how)
    # The kernel still holds the old connections with their counts, and only new bytes are added.
    again = api.call(routes.USAGE_TOTALS).total.bytes
    assert 0 < again - stored["total"]["bytes"] < 5000
    assert megabytes(api, "node") == {"direct": (0, 6), "wireguard": (2, 0), "socks": (2, 0)}
    assert megabytes(api, "site") == {site.v4: (0, 2) for site in (bypassed, handed, native)} | {
        site.v4: (2, 0) for site in (linked, relayed)
    }


def test_open_flows_have_their_app_and_follow_the_switch(turnout, lab, api):
    site = lab.site("www.shop.example")
    stream = turnout.serve("socks", nodes=["socks"]).connect(site.name)

    def sent_after_asking():
        assert route_of(stream) == "socks"
        return api.call(routes.USAGE_TOTALS).total.sent

    eventually(lambda: sent_after_asking() > 0, "the open flow is counted")
    (app,) = api.call(routes.USAGE_TOTALS, UsageQuery("app")).rows
    assert app.name.startswith("py") and app.tunnelled and not app.direct
    assert "shop.example" in turnout("usage", "--by", "site", "--since", "7d")

    turnout("history", "off")
    before = api.call(routes.USAGE_TOTALS).total.sent
    assert sent_after_asking() == before
    turnout("history", "on")
    assert api.call(routes.USAGE_TOTALS).total.sent == before
    eventually(lambda: sent_after_asking() > before, "counting goes on")

    turnout.stop()
    assert list((turnout.state / "usage").iterdir())
    turnout("history", "wipe")
    assert not (turnout.state / "usage").exists()
    assert "No traffic" in turnout("usage")
    assert turnout.attempt("usage", "--since", "7").returncode == 2
