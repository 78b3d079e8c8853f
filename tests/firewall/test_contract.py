"""What every backend promises: nftables for real, and pf against its model."""

import itertools
import socket
import time
from contextlib import closing
from dataclasses import replace

import pytest

from tests.firewall.mac import DIRECT, DIRECT6, GUARD, OTHER, OTHER6, PRIVATE, Mac
from tests.lab.machine import need
from turnout.firewall.policy import PERSISTENT_TABLE, Learned


@pytest.fixture(params=["nftables", "pf"])
def backend(request, tmp_path):
    """A firewall, and whether a new UDP flow gets past it."""
    ports = itertools.count(50000)
    if request.param == "pf":
        mac = Mac(tmp_path)
        with closing(mac.firewall()) as firewall:
            yield firewall, lambda to, port=4000: mac.leaves(to, dport=port, sport=next(ports))
        return
    need("nft")
    lab = request.getfixturevalue("lab")
    from turnout.firewall.nftables import Nftables

    def leaves(to, port=4000):
        sock = lab.host.socket(socket.AF_INET6 if ":" in to else socket.AF_INET, socket.SOCK_DGRAM)
        try:
            return bool(sock.sendto(b"?", (to, port)))
        except PermissionError:
            return False

    with lab.host.entered(), closing(Nftables()) as firewall:
        yield firewall, leaves


@pytest.fixture
def opens_learned(request):
    """pf cannot see a hello, so it opens no learned address by itself."""
    return request.node.callspec.params["backend"] != "pf"


def test_the_guard_opens_only_its_tables_and_outlives_its_maker(backend, opens_learned):
    firewall, leaves = backend
    assert leaves(OTHER) and firewall.tables() == set()
    firewall.apply(GUARD, {OTHER6: Learned(True, time.time() + 60)})
    assert firewall.tables() == {PERSISTENT_TABLE}
    for _ in ("running", "gone"):
        assert all(map(leaves, (DIRECT, DIRECT6, PRIVATE, "198.51.100.9")))
        assert leaves(OTHER6) == opens_learned
        assert not any(map(leaves, (OTHER, "198.51.100.2", "198.51.100.10", "2001:db8:c::a")))
        assert not any(leaves(each, 53) for each in (DIRECT, DIRECT6, PRIVATE, OTHER6, OTHER))
        firewall.close()


def test_answers_and_policies_open_and_shut_addresses(backend, opens_learned):
    firewall, leaves = backend
    soon = time.time() + 60
    firewall.apply(GUARD, {})
    firewall.learn({OTHER: Learned(True, soon), PRIVATE: Learned(False, soon)})
    firewall.learn({OTHER6: Learned(True, time.time() - 1)})
    assert leaves(OTHER) == opens_learned and not leaves(PRIVATE) and not leaves(OTHER6)

    firewall.apply(replace(GUARD, direct=()), {})
    assert leaves(OTHER) == opens_learned and not leaves(DIRECT)
    assert firewall.held(PERSISTENT_TABLE) == {"bypass": 1, "direct": 0, "withheld": 1}

    firewall.learn({OTHER: None, PRIVATE: Learned(True, soon)})
    assert leaves(PRIVATE) and not leaves(OTHER)

    firewall.apply(replace(GUARD, kill_switch=False), {})
    assert leaves(OTHER, 53) and firewall.tables() == set()
