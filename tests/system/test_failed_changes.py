"""A change that fails is rolled back, and ends no flow."""

import pytest

from tests.lab.clients import REFUSED, route_of


def fail_to_save(turnout, *command):
    """With the file open for writing, the change is applied in full and then cannot be saved."""
    before = turnout.config.read_text()
    with turnout.config.open("a"):
        result = turnout.attempt(*command)
    assert result.returncode and "not saved" in result.stderr, result.stderr
    assert turnout.config.read_text() == before


@pytest.mark.parametrize("offload", [True, False])
@pytest.mark.parametrize("kill_switch", ["on", "off"])
def test_gateway_off_ends_flows_only_if_it_succeeds(turnout, lab, offload, kill_switch):
    bank, news = lab.site(), lab.site()
    client = turnout.serve(
        "gateway", bank.v4, nodes=["socks"], kill_switch=kill_switch, gateway={"offload": offload}
    )
    direct, tunnelled = client.connect(bank.v4), client.connect(news.v4)
    assert (route_of(direct), route_of(tunnelled)) == ("direct", "socks")
    fail_to_save(turnout, "gateway", "off")
    assert (route_of(direct), route_of(tunnelled)) == ("direct", "socks")
    assert client.route(news.v4) == "socks"
    lab.wire.forget()
    turnout("gateway", "off")
    with pytest.raises(ConnectionError):
        if not tunnelled.recv(1):
            raise ConnectionAbortedError
    assert not lab.wire.to(news.v4)


@pytest.mark.parametrize("node", ["xray", "wireguard"])
@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_an_edit_of_rules_or_nodes_that_is_not_saved_ends_nothing(turnout, lab, ingress, node):
    bank, news = lab.site(), lab.site()
    gateway = {"gateway": {"offload": True}} if ingress == "gateway" else {}
    client = turnout.serve(ingress, bank.v4, nodes=[node, "socks"], **gateway)
    flows = client.connect(bank.v4), client.connect(news.v4)
    for command in (["st", "remove", bank.v4], ["node", "use", "socks"], ["node", "remove", node]):
        assert list(map(route_of, flows)) == ["direct", node]
        fail_to_save(turnout, *command)
    assert list(map(route_of, flows)) == ["direct", node]
    assert client.route(news.v4) == node
    turnout("node", "remove", node)
    assert list(map(route_of, flows)) == ["direct", REFUSED]
