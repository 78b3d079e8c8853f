import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.core.grammar import RuleError, parse_rule, parse_typed
from turnout.core.names import normalise_name
from turnout.core.private import is_private_address, is_private_name


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("*.Example.COM.", "example.com"),
        (".example.com->BLOCK", "example.com -> block"),
        ("domain:example.com\u00a0→ Office", "example.com -> Office"),
        ("https://me:pw@Bücher.example:8443/a?b=c", "xn--bcher-kva.example"),
        ("example.com/login", "example.com"),
        ("example.com:443", "example.com port:443"),
        ("[2001:DB8::1]:53", "2001:db8::1 port:53"),
        ("http://[2001:db8::1]/", "2001:db8::1"),
        ("10.1.2.3/8", "10.0.0.0/8"),
        ("::ffff:192.0.2.9/120", "192.0.2.0/24"),
        ("UDP port:443, 80,81-90 _sip.example", "_sip.example port:80-90,443 udp"),
        ("port:80,443->x", "port:80,443 -> x"),
        ("from:AA-BB-CC-00-11-22", "from:aa:bb:cc:00:11:22"),
        ("geosite: Google@cn@ADS", "geosite:google@ads@cn"),
        ("geoip:DE -> direct no-resolve", "geoip:de no-resolve -> direct"),
        ("not full:a.example example", "example not full:a.example"),
        ("regexp:'a ->\"b'", 'regexp:"a ->""b"'),
        ("domain:tcp", "domain:tcp"),
    ],
)
def test_spellings_of_one_rule_are_equal(typed, canonical):
    rule = parse_rule(typed)
    assert rule.text == canonical
    assert {rule} == {parse_rule(canonical)}


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("", "no condition"),
        ("1.2.3", "four numbers"),
        ("999.1.1.1", "four numbers"),
        ("10.0.0.0/33", "0 to 32"),
        ("ex*ample.com", "keyword:"),
        ("geosit:cn", "did you mean geosite:"),
        ("a.example b.example", "never both"),
        ("10.0.0.0/8 192.0.2.0/24", "never both"),
        ("tcp udp", "never both"),
        ("a.example direct", "arrow"),
        ("a.example -", "quotes"),
        ("a.example ->", "one action"),
        ("a..example", "empty label"),
        ("port:70000", "65535"),
        ("a.example not", "needs a condition"),
        (r"regexp:(a)\1", "RE2"),
        ('regexp:"a', "not closed"),
        ("app:bin/game", "full path"),
        ("process:~/game", "not expanded"),
        ("app:/opt/*", "no wildcards"),
        ("user:-1", "from 0"),
        ("user:alice user:bob", "never both"),
        ("list:../ads", "as in list:ads"),
        ("a\x1b.example", r"a\x1b"),
        ("https://me:secret@a..example/token", "'https://a..example'"),
    ],
)
def test_look_alikes_are_refused_with_a_hint(typed, hint, capfd):
    with pytest.raises(RuleError, match=re.escape(hint)):
        parse_rule(typed)
    assert capfd.readouterr().err == ""


PIECES = [*" .:/\"'*[]-,@%a1é\ud800", "->", "not ", "regexp:", "port:", "full:", "::", "http://"]


@settings(derandomize=True, database=None, deadline=None, max_examples=1000)
@given(st.lists(st.sampled_from([*PIECES, "10.0.0.1", "a.example"]), max_size=7).map("".join))
def test_any_text_is_refused_or_has_a_stable_spelling(text):
    try:
        rule = parse_rule(text)
    except RuleError as error:
        assert str(error).isprintable()
    else:
        assert parse_rule(rule.text) == rule


def test_owner_conditions_have_one_spelling():
    spellings = {
        "udp APP:'/opt//My Game/./'": 'app:"/opt/My Game/" udp',
        "process:C:/Games/": "process:C:\\Games\\",
        "user:007 not app:curl": "user:7 not app:curl",
    }
    for typed, canonical in spellings.items():
        assert parse_rule(typed).text == parse_rule(canonical).text == canonical
    assert parse_rule('user:7 not app:"a b" tcp').owners == ("user:7", "app:a b")


def test_typed_rules():
    assert parse_typed("*.example.org", "wildcard") == parse_rule("example.org")
    assert parse_typed("10.0.0.1/8", "cidr") == parse_rule("10.0.0.0/8")
    for value, kind in [("a.example", "ip"), ("192.0.2.1", "domain"), ("a", "app")]:
        with pytest.raises(RuleError):
            parse_typed(value, kind)


def test_names():
    assert normalise_name("_x.Straße\u3002Example.") == "_x.xn--strae-oqa.example"
    for bad in ("", ".", "a b", "a\n", "a" * 64, "a." * 128):
        with pytest.raises(ValueError):
            normalise_name(bad)


def test_private():
    assert all(map(is_private_address, ["100.64.0.1", "fd00::1", "::ffff:10.0.0.1", "224.0.0.1"]))
    assert not any(map(is_private_address, ["192.0.2.1", "2001:db8::1", "172.32.0.0", "a"]))
    assert all(map(is_private_name, ["nas", "a.local", "home.arpa"]))
    assert not is_private_name("a.plan")
