from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from turnout.api.handlers.rules import propose_rules
from turnout.config.compiled import profile_warnings
from turnout.config.editor import Editor
from turnout.config.edits import AddRule
from turnout.config.loader import parse_config
from turnout.control.messages import FlowInfo, RuleDraft
from turnout.control.rules import check_rule, rules_of
from turnout.core.grammar import parse_rule

PATH = Path("/c/config.yaml")
TEXT = """\
nodes: {home: 'socks5://127.0.0.1:9'}
split_tunnel:
  rules: [a.example, www.a.example -> block, b.example -> home, a.example]
"""
CONFIG = parse_config(TEXT, PATH)
FLOW = FlowInfo(
    id=1, started=0, ingress="tun", transport="tcp", client="[fd00::7]:5000",
    name="www.shop.co.uk", address="192.0.2.1", port=443, action="direct", node=None, rule=None,
    carrier="relay", sent=0, received=0, app="My App",
)  # fmt: skip


def test_each_rule_has_its_hits_and_its_warnings():
    found = rules_of(CONFIG, {"a.example": 3, None: 5})
    assert [row.hits for row in found.rules] == [3, 0, 0, 0]
    assert [len(row.warnings) for row in found.rules] == [0, 1, 0, 1]
    assert "shadowed by rule 1" in found.rules[1].warnings[0]
    assert (found.default, found.default_hits) == ("tunnel", 5)
    assert found.actions == ["direct", "block", "tunnel", "home"]


def test_with_split_tunnelling_off_the_default_is_the_tunnel():
    config = parse_config("split_tunnel: {enabled: false, mode: inclusive}", PATH)
    assert rules_of(config).default == "tunnel"


@pytest.mark.parametrize(
    ("draft", "error"),
    [
        (RuleDraft(""), "no condition"),
        (RuleDraft("10.0.0.0/33"), "prefix length"),
        (RuleDraft("c.example", "hoem"), "did you mean"),
        (RuleDraft("list:ads"), "no list named"),
        (RuleDraft("c.example", before=6), "pick from 1 to 5"),
    ],
)
def test_a_bad_draft_is_an_answer(draft, error):
    found = check_rule(CONFIG, draft)
    assert found.rule is None and error in found.error


@pytest.mark.parametrize(
    ("draft", "what", "warning"),
    [
        (RuleDraft("C.example"), "Adds rule 5", None),
        (RuleDraft("x.b.example"), "Adds rule 5", "shadowed by rule 3"),
        (RuleDraft("keyword:b.ex", before=3), "Adds rule 3", "'b.example -> home' is shadowed"),
        (RuleDraft("b.example", "block"), "Changes the action of rule 3", None),
        (RuleDraft("b.example", "home", 1), "Rule 3 is already there, and moves to 1", None),
        (RuleDraft("app:curl", "tunnel"), "Adds rule 5", "also takes private"),
    ],
)
def test_a_preview_agrees_with_the_edit(draft, what, warning):
    found = check_rule(CONFIG, draft)
    editor = Editor(TEXT, PATH)
    editor.apply(AddRule(draft.rule, draft.via, draft.before))
    config, [line] = editor.finish()
    assert found.summary == [f"{what}: {line.partition(': ')[2]}"]
    assert found.rule in [rule.text for rule in config.active.rules]
    assert [warning in text for text in found.warnings] == [True] * bool(warning)
    assert set(found.warnings) <= {each.text for each in profile_warnings(config.active)}


def test_an_earlier_rule_for_the_lan_ends_that_warning():
    config = parse_config("split_tunnel: {rules: [private -> direct]}", PATH)
    assert check_rule(config, RuleDraft("app:curl", "tunnel")).warnings == []


def test_checking_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path / "state"))
    assert check_rule(CONFIG, RuleDraft("geosite:ads", "block")).rule == "geosite:ads -> block"
    assert not list(tmp_path.iterdir())


def test_proposals_for_a_flow():
    assert [proposal.condition for proposal in propose_rules(FLOW)] == [
        "shop.co.uk",
        "full:www.shop.co.uk",
        "192.0.2.1",
        'app:"My App"',
        'app:"My App" full:www.shop.co.uk',
        "from:fd00::7",
        "full:www.shop.co.uk port:443",
        "port:443",
    ]


PIECES = ["a", ".", " ", '"', "'", " -> block", "→", "not", "tcp", "\n", "/", "*", "\u200b", ":"]
HOSTILE = st.lists(st.sampled_from(PIECES)).map("".join)


@settings(max_examples=200, deadline=None)
@given(HOSTILE, HOSTILE)
def test_hostile_names_stay_text(name, app):
    for proposal in propose_rules(replace(FLOW, name=name, app=app)):
        rule = parse_rule(f"{proposal.condition} -> direct")
        assert rule.condition_text == proposal.condition
        assert proposal.label.isprintable()
        assert app.startswith("/") or set(rule.owners) <= {f"app:{app.strip()}"}
