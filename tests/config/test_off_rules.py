"""One rule is edited in place, or switched off and on."""

import pytest

from turnout.apps.choices import edits_for
from turnout.config import edits
from turnout.config.edits import AddRule, EditRule, MoveRule, RemoveRule, SwitchRule
from turnout.config.errors import ConfigError
from turnout.config.profiles import Scope, contents_of, without_expired
from turnout.config.sharing import export_data, export_text, parse_shared
from turnout.config.store import ConfigStore
from turnout.control.messages import AppRoutes
from turnout.control.outline import outline_of
from turnout.control.rule_rows import label_of, with_off

TEXT = """\
split_tunnel:
  rules:
    - a.example
    # the bank
    - b.example -> block  # for now
    - c.example
"""


@pytest.fixture
def store(tmp_path):
    (path := tmp_path / "config.yaml").write_text(TEXT)
    return ConfigStore(path)


def edit(store, *changes):
    with store.edit(edits.EditRequest(list(changes))) as edited:
        return edited.summary


def listed(store):
    outline = outline_of(store.load())
    return " ".join(f"{label_of(r)}:{r.rule[0]}" for r in with_off(outline.rules, outline.off))


@pytest.mark.parametrize("name", ["off1", "B.example", "b.example -> block"])
def test_off_and_on_again_leaves_the_file_as_it_was(store, name):
    edit(store, SwitchRule("2", False))
    assert [rule.text for rule in store.load().active.rules] == ["a.example", "c.example"]
    assert listed(store) == "1:a off1:b 2:c"
    assert edit(store, SwitchRule(name, True)) == ["Switched on rule 2: b.example is blocked"]
    assert store.path.read_text() == TEXT


def test_an_edit_keeps_the_place_the_comments_and_what_it_does_not_name(store):
    edit(store, EditRule("2", "d.example"))
    assert store.path.read_text() == TEXT.replace("b.example", "d.example")
    edit(store, SwitchRule("2", False), EditRule("off1", via="direct"))
    assert [each.rule.text for each in store.load().active.off] == ["d.example -> direct"]
    for wrong in (EditRule("1", "c.example"), EditRule("1", via="nowhere"), EditRule("off2", "x")):
        with pytest.raises(ConfigError):
            edit(store, wrong)


@pytest.mark.parametrize(
    ("change", "result"),
    [
        (MoveRule("2", 1), "1:c 2:a off1:b"),
        (MoveRule("1", 2), "off1:b 1:c 2:a"),
        (AddRule("d.example", before=2), "1:a off1:b 2:d 3:c"),
        (AddRule("d.example"), "1:a off1:b 2:c 3:d"),
        (AddRule("c.example", before=1), "1:c 2:a off1:b"),
        (RemoveRule("2"), "1:a off1:b"),
        (RemoveRule("b.example"), "1:a 2:c"),
        (edits.ReplaceRules(["d.example", "c.example", "a.example"]), "1:d 2:c off1:b 3:a"),
        (edits.ReplaceRules([]), "off1:b"),
        (edits.ClearRules(), ""),
    ],
)
def test_other_edits_go_around_a_rule_that_is_off(store, change, result):
    edit(store, SwitchRule("2", False))
    edit(store, change)
    assert listed(store) == result


def test_it_survives_profiles_sharing_and_the_end_of_a_temporary_rule(store):
    edit(store, SwitchRule("2", False), AddRule("t.example", seconds=3600))
    assert [each.index for each in without_expired(store.load(), float("inf")).active.off] == [1]
    edit(store, edits.SaveProfile("copy"), edits.UseProfile("copy"))
    text = export_text(export_data("copy", contents_of(store.load().active), {}))
    shared = parse_shared(text, store.path, Scope([]), {}, with_nodes=False)
    edit(store, edits.PutProfile("theirs", shared.contents), edits.UseProfile("theirs"))
    assert listed(store) == "1:a off1:b 2:c"


def test_a_change_of_mode_that_keeps_the_routes_keeps_its_route_too(store):
    edit(store, SwitchRule("1", False))
    edit(store, *edits_for(store.load(), [], AppRoutes(routes={}, mode="inclusive")).edits)
    assert [each.rule.text for each in store.load().active.off] == ["a.example -> direct"]
