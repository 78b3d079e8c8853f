"""The `interface:NAME` link."""

import pytest

from turnout.nodes.interface import Interface
from turnout.nodes.links import LinkError, format_link, parse_link
from turnout.nodes.subscription import read_subscription


def test_it_reads_back_as_it_was_written():
    link = "interface:tun0.7?dns=10.8.0.1,fd00::1"
    node = parse_link(link)
    assert node == Interface(link="tun0.7", dns_servers=("10.8.0.1", "fd00::1"))
    assert format_link(node) == link


@pytest.mark.parametrize(
    "rest", ["", "lo", "turnout0", "a" * 16, 'a" accept', "../all", "tun*", "a?dns=x", "a?mtu=1"]
)
def test_a_bad_one_is_refused(rest):
    with pytest.raises(LinkError):
        parse_link(f"interface:{rest}")


def test_a_provider_cannot_name_a_link_of_this_machine():
    data = "socks5://203.0.113.2:1080\ninterface:eth0\n\ufeffInterface://eth0#fast\n".encode()
    contents = read_subscription(data, lambda _text: None)
    assert [entry.node.label for entry in contents.entries] == ["socks5"]
    assert "a link of this machine" in contents.skipped
