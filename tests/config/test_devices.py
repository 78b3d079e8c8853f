from pathlib import Path

import pytest

from turnout.config import edits
from turnout.config.compiled import build_classifier
from turnout.config.editor import Editor
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.redaction import Redacted
from turnout.core.facts import Facts

PATH, MAC, OTHER = Path("turnout.yaml"), "aa:bb:cc:00:11:22", "aa:bb:cc:00:11:33"
TEXT = f"""\
devices:
  tablet: {MAC.upper()}
  guests: [{OTHER}, 192.0.2.0/24]
split_tunnel:
  rules:
    - ads.example -> block
    - school.example from:tablet -> tunnel
    - bank.example
    - late.example -> block
"""


def edited(*changes, text=TEXT):
    editor = Editor(text, PATH)
    for change in changes:
        editor.apply(change)
    config, summary = editor.finish()
    return config, [rule.text for rule in config.active.rules], " ".join(summary)


def test_a_name_matches_any_of_its_ids_and_follows_a_change_of_them():
    text = TEXT + "    - from:guests -> block\n"
    classifier = build_classifier(parse_config(text, PATH))
    changed = build_classifier(parse_config(text.replace(OTHER, MAC), PATH), classifier)
    askers = Facts(mac=OTHER), Facts(source="192.0.2.9"), Facts(mac=MAC, source="198.51.100.1")
    assert [classifier.decide(each).certain.rule for each in askers] == [5, 5, None]
    assert [changed.decide(each).certain.rule for each in askers] == [None, 5, 5]


def test_each_choice_goes_where_it_takes_effect_and_replaces_the_last():
    _, rules, summary = edited(
        edits.RouteDevice("tablet", "tunnel"),
        edits.ScheduleDevice("tablet", "20:00-06:00"),
        edits.ScheduleDevice("tablet", "22:00-07:00"),
        edits.BlockDevice(MAC),
        edits.RouteDevice("tablet", "direct"),
    )
    assert rules[:-2] == [
        "from:tablet -> block",
        "from:tablet time:22:00-07:00 -> block",
        "ads.example -> block",
        "school.example from:tablet -> tunnel",
        "not private from:tablet -> direct",
    ]
    assert "passes the rule 'late.example -> block'" in summary


def test_rules_follow_a_device_that_is_renamed_or_forgotten():
    timed = edits.BlockDevice("tablet", seconds=3600)
    config, rules, _ = edited(timed, edits.SetDevice("Living room", [MAC], "tablet"))
    assert set(config.devices) == {"guests", "Living room"} and 0 in config.active.ends
    assert rules[0] == 'from:"Living room" -> block'
    assert edited(edits.RemoveDevice("tablet"))[1][1] == f"school.example from:{MAC} -> tunnel"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (edits.AddRule("from:tablte"), "did you mean 'tablet'"),
        (edits.BlockDevice("phone"), "no device named"),
        (edits.SetDevice("tablet", [OTHER]), "already named"),
        (edits.SetDevice("192.0.2.1", [OTHER]), "cannot name a device"),
        (edits.SetDevice("tv", ["aa:bb"]), "must be a MAC"),
        (edits.SetDevice("tv", []), "needs a MAC"),
        (edits.RouteDevice("tablet", "nowhere"), "not direct, block"),
        (edits.ScheduleDevice("tablet", "22:00-07:00 example.com"), "time:"),
    ],
)
def test_a_bad_edit_is_refused(change, cause):
    with pytest.raises(ConfigError, match=cause):
        edited(change)


def test_ids_are_no_secret_but_a_misplaced_one_stays_hidden():
    shown = Redacted(TEXT.replace("192.0.2.0/24", "hunter2"), PATH).text
    assert MAC.upper() in shown and OTHER in shown and "hunter2" not in shown
