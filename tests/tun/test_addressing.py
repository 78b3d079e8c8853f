from ipaddress import ip_network

import pytest

from turnout.core.errors import Failure
from turnout.tun.addressing import choose_addresses


def test_the_subnets_keep_clear_of_routes_and_of_other_programs_pools():
    taken = [ip_network("172.16.0.0/12"), ip_network("100.64.0.0/10")]
    routes = [ip_network("128.0.0.0/1")]  # half of another VPN's default route
    for _ in range(8):
        chosen = [each.network for each in choose_addresses(routes + taken[2:], ipv6=True)]
        assert [network.version for network in chosen] == [4, 6]
        assert not any(network.overlaps(other) for network in chosen for other in taken)
        taken += chosen
    with pytest.raises(Failure, match="no subnet is free"):
        choose_addresses(taken, ipv6=False)
