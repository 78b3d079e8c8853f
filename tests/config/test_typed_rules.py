"""Rules as people type them: where they land, and which slips are caught."""

import json
from pathlib import Path

import pytest

from turnout.config.editor import Editor
from turnout.config.edits import AddRule
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.control.messages import RuleDraft
from turnout.control.rules import check_rule
from turnout.core.slips import hints_for

PATH = Path("/c/config.yaml")
APP = "app:chat not private -> tunnel"


def text_of(rules):
    return f"split_tunnel:\n  mode: inclusive\n  rules: {json.dumps(rules)}\n"


def add(rules, rule):
    editor = Editor(text_of(rules), PATH)
    editor.apply(AddRule(rule, typed=True, lift=True))
    config, [line] = editor.finish()
    return [each.text for each in config.active.rules], line


@pytest.mark.parametrize(
    ("rules", "rule", "number", "reservation"),
    [
        ([APP], "ads.example -> block", 1, ""),
        ([APP, "ads.example -> block"], "ads.example -> block", 1, ""),
        (["a.example", "from:10.0.0.7 -> direct", APP], "ads.example -> block", 2, ""),
        ([APP], "bank.example -> direct", 1, ""),
        ([APP], "news.example", 2, ""),
        ([APP], "app:game -> block", 2, ""),
        ([APP], "0.0.0.0/0 -> block", 2, "except where rule 1"),
        ([APP], "port:443 udp -> block", 2, "except where rule 1"),
        ([APP, "ok.ads.example"], "ads.example -> block", 3, "or rule 2"),
        ([APP, "app:game -> block"], "bank.example -> direct", 3, "or rule 2"),
        ([APP, "keyword:chat"], "bank.example -> direct", 3, "except where rule 1"),
        (["a.example"], "x.a.example -> block", 2, "only once it is moved above rule 1"),
    ],
)
def test_a_rule_lands_where_it_works_or_says_what_comes_first(rules, rule, number, reservation):
    saved, line = add(rules, rule)
    assert saved.index(rule) + 1 == number
    assert reservation in line and ("('" in line) == bool(reservation)
    draft = RuleDraft(rule, typed=True, lift=True)
    [preview] = check_rule(parse_config(text_of(rules), PATH), draft).summary
    assert preview.partition(": ")[2] == line.partition(": ")[2]


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        ("app:Google Chrome", 'app:"Google Chrome"'),
        ("app: Visual Studio Code udp -> block", 'app:"Visual Studio Code"$'),
        ("process:My Game.exe", 'process:"My Game.exe"'),
        ("app:/opt/My Game/run.sh", 'app:"/opt/My Game/run.sh"'),
        ("Netflix", "netflix.com"),
        ("udp not youtube", "keyword:youtube"),
        ("a.example -> REJECT", "did you mean 'block'"),
    ],
)
def test_a_slip_is_refused_with_the_likely_spelling(rule, hint):
    with pytest.raises(ConfigError, match=hint):
        add([], rule)


@pytest.mark.parametrize(
    "rule",
    ["ru", "lan", "domain:netflix", "*.netflix", "keyword: ads", "app:a b.example", "app:a udp"],
)
def test_what_is_plainly_meant_is_taken(rule):
    assert len(add([], rule)[0]) == 1


def test_a_file_keeps_its_meaning():
    rules = parse_config(text_of(["netflix", "app:Google Chrome"]), PATH).active.rules
    assert [rule.text for rule in rules] == ["netflix", "app:Google chrome"]


def test_only_a_www_name_gets_a_hint():
    assert "write shop.co.uk for" in hints_for("https://www.shop.co.uk/a")[0]
    assert not hints_for("full:www.shop.com") + hints_for("www.co.uk") + hints_for("mail.shop.com")
