"""A name rule ends the direct flows that it covers, though no rule needed their names before."""

import pytest

from tests.lab.clients import REFUSED, http_get, route_of
from tests.lab.plan import Port

CARRIERS = ["socks", "relay", "kernel"]


def serve(turnout, carrier):
    ingress = "socks" if carrier == "socks" else "gateway"
    gateway = {} if carrier == "socks" else {"gateway": {"offload": carrier == "kernel"}}
    return turnout.serve(ingress, mode="inclusive", nodes=["socks"], **gateway)


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("neighbours", [0, 1, 12])
def test_a_flow_to_a_resolved_name_ends(turnout, lab, carrier, neighbours):
    chat, news = lab.site("chat.example"), lab.site("news.example")
    client = serve(turnout, carrier)
    names = [f"n{number}.example" for number in range(neighbours)]
    for name in names:
        lab.dns.set(name, "A", chat.v4)
    names.insert(neighbours // 2, chat.name)
    for name in (*names, news.name):
        client.resolve(name)
    flows = client.connect(chat.v4), client.connect(news.v4)
    assert list(map(route_of, flows)) == ["direct", "direct"]
    turnout("st", "add", chat.name)
    assert list(map(route_of, flows)) == [REFUSED, "direct"]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_flow_whose_hello_was_never_read_ends_once(turnout, lab, carrier):
    site = lab.site()
    client = serve(turnout, carrier)
    web, other = client.connect(site.v4, Port.HTTP), client.connect(site.v4)
    assert http_get(web, "chat.example").route == route_of(other) == "direct"
    turnout("st", "add", "chat.example")
    with pytest.raises(ConnectionError):
        http_get(web, "chat.example")
    assert route_of(other) == "direct"

    web = client.connect(site.v4, Port.HTTP)
    assert http_get(web, "news.example").route == "direct"
    turnout("st", "add", "shop.example")
    assert http_get(web, "news.example").route == "direct"
