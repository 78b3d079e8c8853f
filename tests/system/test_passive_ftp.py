"""A proxy connection by address takes the route of the name that just reached that server."""

import pytest

from tests.lab.clients import read_seen, route_of
from tests.lab.plan import Port
from tests.waiting import eventually


@pytest.mark.parametrize("ingress", ["socks", "connect"])
def test_the_data_connection_of_a_direct_name_goes_direct(turnout, lab, ingress):
    bank, other = lab.site("bank.example"), lab.site()
    client = turnout.serve(ingress, bank.name, nodes=["socks"])
    control = read_seen(client.connect(bank.name, Port.BANNER))
    assert control.route == client.route(control.destination) == "direct"
    assert client.route(other.v4) == "socks"


@pytest.mark.parametrize("node", ["socks", "wireguard"])
def test_the_data_connection_of_a_tunnelled_name_stays_in_the_tunnel(turnout, lab, node):
    work, other = lab.site("work.example"), lab.site()
    client = turnout.serve("socks", work.name, mode="inclusive", nodes=[node])
    assert client.route(work.v4) == "direct"
    control = read_seen(client.connect(work.name, Port.BANNER))
    assert control.route == client.route(control.destination) == node
    assert client.route(other.v4) == "direct"
    assert lab.dns.routes(work.name) == {node}


def test_an_ftp_server_that_only_the_node_can_find_gets_no_direct_connection(turnout, lab):
    async def greet(seen, reader, writer):
        writer.write(seen.line())
        await reader.read()

    lab.services.tcp(21, greet)
    work, no_resolver = lab.site("work.example"), f"tcp://{lab.site().v4}:9"
    client = turnout.serve(
        "socks", work.name, mode="inclusive", nodes=["socks"], dns={"tunnel": [no_resolver]}
    )
    with client.connect(work.name, 21) as control:
        seen = read_seen(control)
        assert seen.route == route_of(client.connect(seen.destination)) == "socks"
    eventually(lambda: client.route(seen.destination) == "direct", "the session is over")
