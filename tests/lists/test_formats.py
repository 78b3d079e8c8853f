import gzip

import pytest

from turnout import Facts
from turnout.core.classifier import Classifier
from turnout.core.grammar import parse_rule
from turnout.core.sets import RuleSet
from turnout.lists.formats import read_list


def matched(parsed, targets, **facts):
    """Those of the names and addresses that the list holds, once through the cache's form."""
    members = RuleSet.from_buffer(parsed.compile().to_bytes())
    classifier = Classifier([parse_rule("list:a -> block")], "inclusive", {"list:a": members})
    found = []
    for target in targets.split():
        key = "address" if target[0].isdigit() else "name"
        decision = classifier.decide(Facts(**{key: target}, **facts))
        if [verdict.action for verdict in decision.candidates] == ["block"]:
            found.append(target)
    return " ".join(found)


# A file, what it holds, what it does not, and the lines that are skipped.
SAMPLES = {
    "plain": (
        "a.example\n*.b.example\n192.0.2.9/25\n203.0.113.1-203.0.113.6\nc.example:53",
        "a.example x.a.example b.example 192.0.2.1 203.0.113.6",
        "xa.example c.example 192.0.2.200 203.0.113.7",
        [5],
    ),
    "hosts": (
        "127.0.0.1 localhost\n::1 localhost ip6-loopback\n0.0.0.0 a.example b.example\n"
        ":: c.example\n192.0.2.1 nas.example",
        "a.example b.example c.example",
        "x.a.example localhost nas.example 192.0.2.1",
        [5],
    ),
    "adblock": (
        "[Adblock Plus 2.0]\n@@||ok.a.example^\n||a.example^\n|b.example^\n||tv.*.test^\n||open.\n"
        "||c.example^$third-party\n||d.example/ad.js\ne.example##.banner\n||f.example^\n"
        "||f.example^$badfilter\n||no.ok.a.example^$important\n@@||y.no.ok.a.example^$important\n"
        "||192.0.2.1^\n/^ad[0-9]+\\./\n*",
        "x.a.example b.example x.tv.p.q.test open.example no.ok.a.example 192.0.2.1 ad1.example",
        "ok.a.example x.b.example xtv.p.test reopen.example c.example d.example e.example "
        "f.example y.no.ok.a.example",
        [7, 8, 9, 16],
    ),
    "dnsmasq": (
        "server=/a.example/127.0.0.1#5353\naddress=/b.example/#\nipset=/.c.example/d.example/s\n"
        "server=/ok.a.example/#\nserver=/no.ok.a.example/\nlocal=/*.e.example/\naddress=/#/\n"
        "#server=/f.example/\ncache-size=9",
        "x.a.example b.example c.example d.example no.ok.a.example x.e.example",
        "ok.a.example x.ok.a.example e.example f.example",
        [7, 9],
    ),
    "v2fly": (
        "a.example @ads\nfull:b.example:@cn\nkeyword:track\nregexp:^ad\\d\\.:@ads\ninclude:more",
        "x.a.example b.example xtrackx.example ad1.example",
        "x.b.example bad1.example more",
        [5],
    ),
    "clash": (
        "payload:\n  - '+.a.example'\n  - .b.example\n  - \"*.c.example\"\n  - d.example\n"
        "  - 192.0.2.0/24\n  - DOMAIN-SUFFIX,e.example\n  - 'x*.f.example'\n  - '+.cut",
        "a.example x.y.b.example x.c.example d.example 192.0.2.1 x.e.example",
        "b.example c.example x.y.c.example x.d.example x1.f.example cut",
        [8, 9],
    ),
    "surge": (
        "DOMAIN,a.example\nDOMAIN-SUFFIX, b.example\nDOMAIN-KEYWORD,api.proxy-\n"
        "IP-CIDR,192.0.2.1/24,no-resolve\nDOMAIN-WILDCARD,c?.*.test\nURL-REGEX,^http://d\n"
        "DOMAIN-SUFFIX,*.e.example\nIP-CIDR,203.0.113.0/24,src",
        "a.example x.b.example api.proxy-1.example 192.0.2.0 c1.x.test",
        "x.a.example c.x.test x.e.example 203.0.113.1",
        [6, 7, 8],
    ),
    "surge-domain-set": (
        ".a.example\nb.example",
        "a.example x.a.example b.example",
        "x.b.example",
        [],
    ),
    "sing-box": (
        '{"version": 3, "rules": [\n{"domain": "a.example", "domain_suffix": [".b.example"]},\n'
        '{"domain": "c.example", "port": 443},\n]}',
        "a.example x.b.example",
        "x.a.example b.example c.example",
        [3],
    ),
}
SAVINGS = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-be"),
    "tabs": lambda text: text.replace(" ", "\t").replace("\n", "\t\n\t").encode(),
    "capitals": lambda text: text.replace("example", "EXAMPLE").encode(),
    "comments": lambda text: text.replace("\n", " # why, ||not^\n").encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("format", SAMPLES)
def test_entries_keep_their_meaning_however_the_file_was_saved(format, saving):
    text, inside, outside, skipped = SAMPLES[format]
    detected, parsed = read_list(SAVINGS[saving](text))
    assert detected == format
    assert matched(parsed, f"{inside} {outside}") == inside
    assert [entry.line for entry in parsed.skipped.examples] == skipped


@pytest.mark.parametrize(
    "title", ["My list, May 2026", "Domains", "# 0.0.0.0 x\n" * 6000 + "By: me"], ids=len
)
@pytest.mark.parametrize("format", SAMPLES)
def test_a_title_changes_nothing(format, title):
    text, inside, outside, _ = SAMPLES[format]
    detected, parsed = read_list(f"{title}\n{text}".encode())
    assert (detected, matched(parsed, f"{inside} {outside} domains")) == (format, inside)


def test_the_format_can_be_chosen():
    targets = "a.example x.a.example b.example x.b.example"
    for format, inside in {"plain": targets, "clash": "x.a.example b.example"}.items():
        assert matched(read_list(b".a.example\nb.example", format)[1], targets) == inside


@pytest.mark.parametrize(
    "text", ["payload: ['+.a.example',\n b.example]", '{"payload": ["+.a.example"]}']
)
def test_a_payload_may_be_in_flow_style(text):
    assert matched(read_list(text.encode())[1], "x.a.example x.b.example") == "x.a.example"


def test_a_flow_payload_needs_no_libyaml(monkeypatch):
    monkeypatch.delattr("yaml.CSafeLoader")
    assert len(read_list(b"payload: [a.example, b.example]")[1]) == 2


def test_yaml_markers_and_ruled_lines_are_not_names():
    parsed = read_list(b"---\npayload:\n- a.example\n...")[1]
    assert (len(parsed), parsed.skipped.count) == (1, 0)
    assert len(read_list(b"a.example\n-----")[1]) == 1


def test_no_resolve_holds_for_its_own_entry_and_programs_are_owners():
    text = b"IP-CIDR,192.0.2.0/24,no-resolve\nIP-CIDR,203.0.113.0/24\nPROCESS-NAME,My App.exe"
    parsed, both = read_list(text)[1], "192.0.2.1 203.0.113.1"
    assert matched(parsed, both) == both
    assert matched(parsed, both, name="a.example", by_name=True) == "203.0.113.1"
    assert parsed.owners == ["process:My App.exe"]


REFUSED = {
    "HTML page": b"HTTP/1.1 502\n\n<!DOCTYPE html>\na.example",
    "gzip": gzip.compress(b"a.example"),
    "ambiguous: it has both hosts and dnsmasq": b"0.0.0.0 a.example\nserver=/b.example/",
    "turnout import": b"proxies: []\nrules:\n  - DOMAIN,a.example,DIRECT",
    "line 2: truncated": b'{"rules": [\n{"domain": ["a.exa',
    "payload is truncated": b"payload: [a.example, b",
    "JSON without": b'{"message": "rate limited"}',
    "no entry can be used": b"Forbidden",
    "nest deeper": b'{"rules": ' + b"[" * 100_000,
    "10,000 regular expressions": b"regexp:a\n" * 10_001,
    "too large together": b"regexp:a{1000}\n" * 1001,
    "5,000,000 lines": b"\n" * 5_000_001,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(ValueError, match=cause):
        read_list(REFUSED[cause])


def test_long_runs_of_colons_are_read_in_one_pass():
    lines = (":" * 4000 + "2 a.example\n") * 2000  # minutes, if quadratic
    parsed = read_list((lines + "0:0::1 b.example\n").encode(), "hosts")[1]
    assert (parsed.names["full"], parsed.skipped.count) == (["b.example"], 2000)
