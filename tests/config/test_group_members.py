"""Patterns, manual choices, and edits of groups."""

import pytest

from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.editor import Editor
from turnout.config.edits import ChooseMember, EditGroup
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.core.verdict import Verdict
from turnout.router.snapshot import Pin, Snapshot, facts_of_address

TEXT = """\
nodes: {jp1: 'socks5://a.test:1', jp-trial: 'socks5://a.test:2', us: 'socks5://a.test:3'}
groups:
  japan: {nodes: [jp1, jp-trial, us], match: JP, exclude: trial}
  bare: [us]
  video: {nodes: [japan, us, direct, block], pick: manual}
split_tunnel: {rules: ['198.51.100.1 -> video']}
"""


@pytest.fixture
def edit(tmp_path):
    def edit(*edits):
        editor = Editor(TEXT, tmp_path / "config.yaml")
        for each in edits:
            editor.apply(each)
        return editor.finish()[0]

    return edit


def test_a_group_in_use_is_changed_in_place(edit):
    video = edit().groups["video"]
    assert (video.chosen, video.usable_nodes, video.nodes) == ("japan", ("jp1",), ("jp1", "us"))
    config = edit(EditGroup("japan", exclude="", tolerance="50ms"), EditGroup("bare", title="🚀 A"))
    assert config.groups["video"].usable_nodes == ("jp1", "jp-trial")
    assert (config.groups["japan"].tolerance, config.groups["bare"].title) == (0.05, "🚀 A")


@pytest.mark.parametrize("choice", ["direct", "block"])
def test_the_classifier_and_pins_see_a_choice_that_leaves_the_tunnel(edit, choice):
    config = edit(ChooseMember("video", choice))
    classifier = build_classifier(config, build_classifier(edit()))
    assert classifier.decide(facts_of_address("198.51.100.1")).certain.action == choice
    [pin] = Snapshot(config, classifier, pins=(Pin("key", Verdict("video", None)),)).pins
    assert pin.verdict.action == choice


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ([ChooseMember("japan", "jp1")], "picks by itself"),
        ([ChooseMember("video", "jp1")], "has no member"),
        ([EditGroup("video", match="jp"), ChooseMember("video", "us")], "has no member"),
        ([ChooseMember("video", "us"), EditGroup("video", ["direct", "jp1"])], "would go direct"),
        ([EditGroup("japan", ["video"])], "a cycle"),
        ([EditGroup("video", pick="fastest")], "only with `pick: manual`"),
        ([EditGroup("japan", match="(?!x)")], "RE2"),
    ],
)
def test_bad_edits_are_refused(edit, edits, cause):
    with pytest.raises(ConfigError, match=cause):
        edit(*edits)


@pytest.mark.parametrize("keys", ["nodes: [us, direct]", "nodes: [direct, us], selected: us"])
def test_a_lost_member_never_makes_a_group_direct(tmp_path, keys):
    text = TEXT.replace("nodes: [japan, us, direct, block]", f"{keys}, match: jp")
    config = parse_config(text, tmp_path / "config.yaml")
    assert config.groups["video"].chosen is None and not config.untunnelled_actions()
    assert any("group video refuses its traffic" in each for each in config_warnings(config))
