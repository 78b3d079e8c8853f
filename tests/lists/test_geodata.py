import pytest

from turnout import Facts, load_geoip, load_geosite
from turnout.lists.geodata import geosite_categories
from turnout.lists.model import ListError


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def site(kind, value, *attributes):
    tags = b"".join(field(3, field(1, tag) + field(2, 1)) for tag in attributes)
    return field(2, (field(1, kind) if kind else b"") + field(2, value) + tags)


SITES = field(
    1,
    field(1, b"SHOP")
    + site(2, b"shop.example")
    + site(3, b"ads.example", b"ads", b"!cn")
    + site(0, b"track", b"ads")
    + site(1, b"^cdn[0-9]+")
    + site(2, b"not a name"),
)
NETWORK = field(2, field(1, bytes([192, 0, 2, 0])) + field(2, 24))
ADDRESSES = field(1, field(1, b"XA") + NETWORK) + field(1, field(1, b"XB") + NETWORK + field(3, 1))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "geo.dat"


def test_kinds_and_attributes(path, caplog):
    path.write_bytes(SITES)
    assert geosite_categories(path) == ["shop"]
    assert load_geosite(path, "Shop").entries(Facts(name="cdn1.track.shop.example")) == [
        "domain:shop.example",
        "keyword:track",
        "regexp:^cdn[0-9]+",
    ]
    assert "skipped 1" in caplog.text
    assert [len(load_geosite(path, f"shop@{tags}")) for tags in ("ads", "ads@!cn")] == [2, 1]


def test_addresses_and_reverse_match(path):
    path.write_bytes(ADDRESSES)
    assert list(load_geoip(path, "xa").networks()) == ["192.0.2.0/24"]
    others = load_geoip(path, "xb")
    addresses = ("192.0.1.255", "192.0.2.0", "192.0.2.255", "192.0.3.0", "2001:db8::1")
    assert [len(others.entries(Facts(address=a))) for a in addresses] == [1, 0, 0, 1, 1]


def test_a_set_is_reused_until_its_file_changes(path):
    path.write_bytes(SITES)
    assert load_geosite(path, "shop") is load_geosite(path, "shop")
    path.write_bytes(field(1, field(1, b"SHOP") + site(2, b"other.example")))
    assert len(load_geosite(path, "shop")) == 1


@pytest.mark.parametrize(
    ("content", "load", "spec", "cause"),
    [
        (None, load_geosite, "shop", "No such file"),
        (b"", load_geosite, "shop", "empty"),
        (SITES[:-3], load_geosite, "shop", "truncated"),
        (b"\n<!DOCTYPE html><html>", load_geosite, "shop", "HTML"),
        (b"a.example\nb.example\n", load_geosite, "shop", "not a geosite"),
        (ADDRESSES, load_geosite, "xa", "looks like a geoip"),
        (SITES, load_geoip, "de", "looks like a geosite"),
        (SITES, load_geosite, "shopp", "did you mean shop"),
        (SITES, load_geosite, "shop@add", "no attribute @add"),
    ],
)
def test_errors_name_the_file_and_the_cause(path, content, load, spec, cause):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ListError, match=f"geo.dat: .*{cause}"):
        load(path, spec)


def test_a_category_has_the_limits_of_any_list(path):
    path.write_bytes(field(1, field(1, b"SHOP") + site(1, b"a") * 10_001))
    with pytest.raises(ListError, match="limit of 10,000 regular expressions"):
        load_geosite(path, "shop")
