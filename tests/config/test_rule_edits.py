import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.config import document
from turnout.config.compiled import config_warnings
from turnout.config.editor import MAX_SUMMARY_LINES, Editor
from turnout.config.edits import AddRule, DropExpired, MoveRule, RemoveNode, RemoveRule
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.profiles import lists_expired, next_end, without_expired

PATH = Path("/c/config.yaml")
HEAD = "nodes: {home: 'socks5://127.0.0.1:9'}\nsplit_tunnel:\n  rules:\n"
TEXT = HEAD + "    - a.example  # mine\n    - b.example -> block\n"
PAST = "    - {value: old.example -> home, until: 2001-01-01T00:00:00Z}\n"


def edited(text, *edits):
    editor = Editor(text, PATH)
    for edit in edits:
        editor.apply(edit)
    return editor.text, *editor.finish()


def rules(config):
    return [rule.text for rule in config.active.rules]


def test_a_temporary_rule_goes_first_and_leaves_the_permanent_one():
    text, config, summary = edited(TEXT, AddRule("b.example", "direct", seconds=3600))
    assert rules(config) == ["b.example -> direct", "a.example", "b.example -> block"]
    assert summary == ["Added rule 1 for 1h: b.example goes direct"]
    assert next_end(config) == pytest.approx(time.time() + 3600, abs=60)
    assert config_warnings(config) == []
    assert rules(without_expired(config, time.time() + 3602)) == ["a.example", "b.example -> block"]

    text, config, _ = edited(text, AddRule("b.example", "home", seconds=60), AddRule("b.example"))
    assert rules(config) == ["b.example -> home", "a.example", "b.example"]
    assert config.active.ends == {0: pytest.approx(time.time() + 60, abs=30)}
    assert edited(TEXT, AddRule("c.example", before=3, seconds=9))[1].active.ends.keys() == {2}


def test_a_past_rule_is_ignored_and_has_no_number():
    text = TEXT.replace(HEAD, HEAD + PAST)
    config = parse_config(text, PATH)
    assert (rules(config), lists_expired(config)) == (["a.example", "b.example -> block"], True)
    assert rules(edited(text, RemoveRule("1"))[1]) == ["b.example -> block"]
    assert edited(text, DropExpired())[0] == TEXT
    assert not edited(text, RemoveNode("home"))[1].nodes


@pytest.mark.parametrize("until", ["soon", "2030-01-01", "2030-01-01T10:00:00", "[1]"])
def test_an_end_needs_a_time_and_a_zone(until):
    with pytest.raises(ConfigError, match=r"config.yaml:4: a rule's `until`"):
        parse_config(HEAD + f"    - {{value: a.example, until: {until}}}\n", PATH)


def test_many_rules_read_the_text_back_a_fixed_number_of_times(monkeypatch):
    parses, parse = [], document.parse_tree
    monkeypatch.setattr(document, "parse_tree", lambda *a: parses.append(1) or parse(*a))
    names = [f"n{number}.example" for number in range(500)]
    text, config, summary = edited(TEXT, *map(AddRule, names))
    assert (rules(config)[2:], len(summary)) == (names, MAX_SUMMARY_LINES + 1)
    text, config, _ = edited(text, *(AddRule(name, "block") for name in names))
    text, config, _ = edited(text, *(AddRule(name, "home", before=1) for name in names))
    assert rules(config)[:500] == [f"{name} -> home" for name in reversed(names)]
    assert edited(text, *map(RemoveRule, names))[0] == TEXT
    assert len(parses) < 12


_NAMES = st.sampled_from(["a.example", "b.example", "c.example", "d.example"])
_EDITS = st.one_of(
    st.builds(AddRule, _NAMES, st.sampled_from([None, "block"]), st.sampled_from([None, 1, 2])),
    st.builds(AddRule, _NAMES, seconds=st.just(600)),
    st.builds(RemoveRule, _NAMES),
    st.builds(MoveRule, _NAMES, st.integers(1, 3)),
)


@settings(deadline=None, max_examples=150)
@given(st.sampled_from([TEXT, HEAD, HEAD + "    [a.example, b.example]\n"]), st.lists(_EDITS))
def test_edits_together_equal_edits_in_turn(start, edits):
    text, valid = start, []
    for edit in edits:
        try:
            text = edited(text, edit)[0]
        except ConfigError as error:
            assert "there is no rule" in str(error)
        else:
            valid.append(edit)
    together, in_turn = edited(start, *valid)[1], parse_config(text, PATH)
    assert rules(together) == rules(in_turn)
    assert together.active.ends.keys() == in_turn.active.ends.keys()
