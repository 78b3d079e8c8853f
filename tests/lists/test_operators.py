"""`asn:` rules, and `geoip:` codes that are no country."""

import pytest

from tests.lists.test_binary import database, encoded
from turnout import Facts, load_geoip
from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.editor import Editor
from turnout.config.edits import OfferGeodata
from turnout.config.errors import ConfigError
from turnout.config.lists import list_feeds
from turnout.config.loader import parse_config

RULES = "split_tunnel: {rules: ['asn:64496 -> block', 'asn:AS64497', 'asn:64498']}\n"
OPERATORS = database(encoded({"autonomous_system_number": 64496}), encoded({"asn": "AS64497"}))


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path / "state"))


def test_an_address_has_its_operators_route(tmp_path):
    (tmp_path / "asn.mmdb").write_bytes(OPERATORS)
    config = parse_config(f"asn: asn.mmdb\n{RULES}", tmp_path / "c.yaml")
    classifier = build_classifier(config)
    addresses = ("1.2.3.4", "192.0.2.1", "129.0.0.1")
    assert [classifier.decide(Facts(address=a)).safest.rule for a in addresses] == [1, 2, None]
    assert any("asn:64498 is empty" in text for text in config_warnings(config))


def test_a_database_of_countries_is_refused(tmp_path):
    (tmp_path / "asn.mmdb").write_bytes(database(encoded("DE"), encoded("FR")))
    with pytest.raises(ConfigError, match="no AS numbers"):
        build_classifier(parse_config(f"asn: asn.mmdb\n{RULES}", tmp_path / "c.yaml"))


def test_with_no_key_the_database_is_downloaded(tmp_path):
    config = parse_config(RULES, tmp_path / "c.yaml")
    [feed] = list_feeds(config)
    assert any("asn:64496 has not been fetched" in text for text in config_warnings(config))
    (copy := tmp_path / "copy").write_bytes(OPERATORS)
    feed.validate(copy)
    copy.write_bytes(database(encoded("DE"), encoded("FR")))
    with pytest.raises(ValueError, match="no AS numbers"):
        feed.validate(copy)


def test_an_offer_fills_only_what_is_open(tmp_path):
    editor = Editor("geosite: own.dat\ngeoip: {every: 7d}\n", tmp_path / "c.yaml")
    editor.apply(OfferGeodata(*(f"https://a.test/{n}" for n in range(3))))
    config, _ = editor.finish()
    assert config.geosite == tmp_path / "own.dat"
    assert (config.geoip.url, config.geoip.every) == ("https://a.test/1", 7 * 86_400)
    assert config.asn.url == "https://a.test/2"
    with pytest.raises(ConfigError, match="needs a URL"):
        Editor("", tmp_path / "c.yaml").apply(OfferGeodata(asn="own.mmdb"))


def test_codes_that_are_no_country(tmp_path):
    several = b"\2\4" + encoded("nl") + encoded("telegram")  # an array, as in a .metadb
    path = tmp_path / "geoip.metadb"
    path.write_bytes(database(several, encoded({"country": {"iso_code": "TELEGRAM"}})))
    assert sorted(load_geoip(path, "telegram").networks()) == ["0.0.0.0/1", "192.0.0.0/2"]
    assert list(load_geoip(path, "nl").networks()) == ["0.0.0.0/1"]
