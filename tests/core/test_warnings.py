import pytest

from turnout import parse_rule
from turnout.core.warnings import rule_warnings


def warnings(texts, mode):
    return rule_warnings([parse_rule(text) for text in texts.split(";")], mode)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ("example.com", "www.example.com -> block"),
        ("sub:example.com", "full:a.example.com udp"),
        ("keyword:ads", "myads.example"),
        ("10.0.0.0/8", "10.1.0.0/16 port:22"),
        ("port:1-1000", "port:80,443"),
        ("geosite:google", "geosite:google@ads -> block"),
        ("10.0.0.0/8", "10.0.0.0/8 no-resolve"),
    ],
)
def test_only_the_narrower_rule_is_shadowed(wide, narrow):
    [found] = warnings(f"{wide};{narrow}", "exclusive")
    assert (found.number, found.kind, found.shadowed_by) == (2, "shadowed", 1)
    assert "shadowed by rule 1" in found.text
    assert warnings(f"{narrow};{wide}", "exclusive") == []


@pytest.mark.parametrize("texts", ["0.0.0.0/0", "::/0", "udp", "not geoip:de", "port:22 -> office"])
def test_taking_the_lan_unnamed(texts):
    [found] = warnings(texts, "inclusive")
    assert found.kind == "tunnels_lan" and "LAN" in found.text


@pytest.mark.parametrize(
    "texts", ["10.8.0.0/16", "private", "udp not private", "private -> direct;udp", "udp -> block"]
)
def test_naming_or_sparing_the_lan(texts):
    assert warnings(texts, "inclusive") == []
