import pytest

from turnout.core.names import registrable


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("www.bank.example", "bank.example"),
        ("shop.example.co.uk", "example.co.uk"),
        ("static.someone.github.io", "someone.github.io"),
        ("d111.cloudfront.net", "d111.cloudfront.net"),
        ("cloudfront.net", None),
        ("printer.lan", None),
        ("1.2.0.192.in-addr.arpa", None),
    ],
)
def test_a_site_is_what_one_owner_holds(name, site):
    assert registrable(name) == site
