"""Lists are fetched through the tunnel, behind the kill switch and with no daemon."""

from tests.lab.clients import Client
from tests.lab.machine import need, need_tun
from tests.list_server import list_server
from tests.waiting import eventually


def test_a_missing_list_leaks_nothing_and_is_fetched_through_the_tunnel(turnout, lab):
    need("nft")
    need_tun()
    home, listed, other = lab.site("lists.example"), lab.site("in.example"), lab.site("out.example")
    lab.dns.set("lists.example", "AAAA")
    with lab.internet.entered():
        web = lab.exits.enter_context(list_server(address=home.v4))
    turnout.configure(
        "list:x",
        mode="inclusive",
        kill_switch="on",
        gateway={"enabled": True},
        lists={"x": f"http://lists.example:{web.port}/x"},
    )
    turnout.start()
    client = Client(lab.host)
    lab.wire.forget()
    assert client.resolve("in.example", "A")
    assert client.route(listed.v4) == client.route(other.v4) == "xray"
    assert not any(each.port == 53 and b"\x02in\x07" in each.data for each in lab.wire.packets())

    web.pages["/x"] = b"in.example\nlists.example\n"
    turnout("list", "update")
    eventually(lambda: not any("list:x" in w for w in turnout.status()["warnings"]), "it is loaded")
    assert (client.route(listed.v4), client.route(other.v4)) == ("xray", "direct")

    assert turnout.stop() == 0
    web.pages["/x"] = b"out.example\n"
    assert "list:x: updated" in turnout("list", "update")
    assert not lab.wire.to(home.v4)
    assert not lab.host.pids()
