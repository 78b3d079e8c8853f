import pytest

from turnout.core.prefixes import PrefixTable

ENTRIES = [
    ("0.0.0.0/0", "default"),
    ("32.1.0.0/16", "the first bits of 2001::"),
    ("192.0.2.0/24", "first"),
    ("192.0.2.0/24", "second"),
    ("192.0.2.7", "host"),
    ("2001:db8::/32", "IPv6"),
]


@pytest.mark.parametrize(
    ("address", "found"),
    [
        ("198.51.100.1", "default"),
        ("192.0.2.1", "first"),
        ("192.0.2.7", "host"),
        ("2001:db8::1", "IPv6"),
        ("2001:db9::1", None),
    ],
)
def test_the_longest_prefix_of_the_same_family_wins(address, found):
    assert PrefixTable(ENTRIES).get(address) == found
