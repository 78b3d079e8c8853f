from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.config.editor import Editor
from turnout.config.edits import AddRule, RemoveRule, ReplaceRules
from turnout.config.errors import ConfigError

HEAD = "split_tunnel:\n  rules:\n"
LATER = "{value: t.example, until: 2999-01-01T00:00:00Z}"


def edited(text, *edits):
    editor = Editor(text, Path("/c/config.yaml"))
    for edit in edits:
        editor.apply(edit)
    config, summary = editor.finish()
    return editor.text, config.active, summary


def test_rules_that_stay_keep_their_comments_and_their_end():
    text, profile, summary = edited(
        f"{HEAD}    - {LATER}\n    # the bank\n    - A.example  # mine\n    - gone.example\n"
        "    - b.example  # ads\nhistory: false  # kept\n",
        ReplaceRules(["b.example -> block", "new.example", "a.example", "t.example"]),
    )
    assert text == (
        f"{HEAD}    - b.example -> block  # ads\n    - new.example\n    # the bank\n"
        f"    - A.example  # mine\n    - {LATER}\nhistory: false  # kept\n"
    )
    assert list(profile.ends) == [3]
    assert summary[0].startswith("The list has 4 rules (1 added, 1 removed)")


def test_of_a_temporary_rule_and_its_permanent_twin_the_permanent_one_stays():
    before = f"{HEAD}    - {LATER}\n    - t.example\n"
    assert edited(before, ReplaceRules(["t.example"] * 2))[0] == before
    assert edited(before, ReplaceRules(["t.example"]))[0] == f"{HEAD}    - t.example\n"


def test_a_rule_that_ended_since_it_was_read_does_not_become_permanent():
    before = f"{HEAD}    - {LATER.replace('2999', '2001')}\n    - a.example\n"
    _, profile, summary = edited(before, ReplaceRules(["t.example", "a.example"]))
    assert [rule.text for rule in profile.rules] == ["a.example"]
    assert summary[0].startswith("Left out t.example, whose time was up")


def test_a_bad_rule_is_named_by_its_number():
    with pytest.raises(ConfigError, match="rule 2: the action 'nowhere'"):
        edited(HEAD, ReplaceRules(["a.example", "b.example -> nowhere"]))


RULES = st.lists(st.sampled_from(["a.test", "a.test -> block", "b.test", "c.test", "port:80"]))
LAYOUTS = [
    lambda rules: HEAD + "\n".join(f"    - {rule}  # {at}" for at, rule in enumerate(rules)),
    lambda rules: (HEAD + "".join(f"\n  # x\n  - {r}\n" for r in rules)).replace("\n", "\r\n"),
    lambda rules: f"split_tunnel: {{rules: {rules}}}\n",
    lambda rules: "",
]


@settings(max_examples=120, deadline=None)
@given(RULES, RULES, st.sampled_from(LAYOUTS))
def test_any_list_replaces_any_other_in_the_middle_of_a_batch(before, after, layout):
    edits = AddRule("x.test"), ReplaceRules(after), AddRule("y.test"), AddRule("z.test", before=1)
    _, profile, _ = edited(layout(before), *edits, RemoveRule("y.test"))
    assert [rule.text for rule in profile.rules] == ["z.test", *after]
