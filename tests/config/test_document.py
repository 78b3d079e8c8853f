from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.config.document import Document
from turnout.config.errors import ConfigError

PATH = Path("config.yaml")
KEYS = ["s", "r"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "s:\n  r:\n    - x\n"),
        ("# é 🙂", "# é 🙂\ns:\n  r:\n    - x\n"),
        ("s: # c\nt: 1\n", "s: # c\n  r:\n    - x\nt: 1\n"),
        ("s:\n    m: 'é'  # c\n\nt: 1", "s:\n    m: 'é'  # c\n    r:\n      - x\n\nt: 1"),
        ("s:\n  r: []  # c\n", "s:\n  r:  # c\n    - x\n"),
        ("s:\n  r: null\n", "s:\n  r:\n    - x\n"),
        ("s:\r\n  r:\r\n  - a\r\n\r\n# t\r\n", "s:\r\n  r:\r\n  - a\r\n  - x\r\n\r\n# t\r\n"),
        ("s:\n  r: [a,  'b'] # c\n", "s:\n  r: [a,  'b', x] # c\n"),
        ("s: {m: 1}\n", "s: {m: 1, r: [x]}\n"),
        ('{"s": {"r": []}}', '{"s": {"r": [x]}}'),
    ],
)
def test_appending_changes_nothing_else(before, after):
    document = Document(before, PATH)
    items = document.get(KEYS)
    document.insert_items(KEYS, {len(items.data) if items and not items.null else 0: ["x"]})
    assert document.text == after


def test_comments_follow_their_item():
    document = Document("s:\n  r:\n    - a  # one\n    # about b\n    - b\n", PATH)
    document.insert_items(KEYS, {1: ["x"]})
    document.move(KEYS, 0, 2)
    assert document.text == "s:\n  r:\n    - x\n    # about b\n    - b\n    - a  # one\n"
    document.clear(KEYS)
    assert document.text == "s:\n  r: []\n    # about b\n"


def test_setting_keeps_the_quotes_and_the_comment():
    document = Document('a: "x"   # c\nb:\n', PATH)
    document.set(["a"], "y")
    document.set(["b"], False)
    assert document.text == 'a: "y"   # c\nb: false\n'


@pytest.mark.parametrize("keys", [["a"], ["b"]])
def test_a_shared_list_is_refused_and_left_alone(keys):
    text = "a: &shared\n- x\nb: *shared\n"
    document = Document(text, PATH)
    with pytest.raises(ConfigError, match="anchor"):
        document.insert_items(keys, {0: ["y"]})
    assert document.text == text


LAYOUTS = [
    "# é\ns:\n  r:\n    - a # one\n\n    # keep\n    - 'b'\n    -\n      c\nt: 1\n",
    "s:\r\n  r: # keep\r\n  - value: a\r\n    type: b\r\n  - >-\r\n    b\r\n\r\n  - c",
    "s: {r: [a, {value: b}, c,], m: 1} # keep\n",
    "s:\n  r: [\n    a, # one\n    b\n    , c\n  ]\n# keep\n",
    "---\ns:\n  r: &unused\n    - a\n# keep\n...\n",
    "# keep\rs:\r  r:\r    - a\r",
]
TEXTS = st.sampled_from(["*.x", "no", "1:30", "fe80::", "a #b", "a, b", "it's", "null"]) | st.text(
    st.characters(codec="utf-8"), max_size=6
)
STEPS = st.tuples(st.sampled_from("iidmsc"), st.integers(0, 9), st.integers(0, 9), TEXTS)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(LAYOUTS), st.lists(STEPS, max_size=6))
def test_any_edits_read_back_as_on_a_plain_list(layout, steps):
    document, model = Document(layout, PATH), yaml.safe_load(layout)
    items = model["s"]["r"]
    for kind, one, other, text in steps:
        if kind == "i" or not items:
            document.insert_items(KEYS, {(at := one % (len(items) + 1)): [text]})
            items.insert(at, text)
        elif kind == "d":
            document.delete([*KEYS, at := one % len(items)])
            del items[at]
        elif kind == "m":
            document.move(KEYS, at := one % len(items), to := other % len(items))
            items.insert(to, items.pop(at))
        elif kind == "s":
            document.set([*KEYS, at := one % len(items)], text)
            items[at] = text
        else:
            document.clear(KEYS)
            items.clear()
        assert yaml.safe_load(document.text) == model
    assert "# keep" in document.text


@pytest.mark.parametrize(
    ("before", "data", "after"),
    [
        ("r: # c\n  - a\n  - b\nt: 1\n", ["x"], "r: # c\n  - x\nt: 1\n"),
        ("r:\r\n# c\r\n- a\r\nt: 1", ["x", "y"], "r:\r\n# c\r\n- x\r\n- y\r\nt: 1"),
        ("r: # c\n- a\n- b\nt: 1\n", [], "r: [] # c\nt: 1\n"),
        ("r:\n  a: 1\n  b: 2", {"x": ["y"]}, "r:\n  x:\n    - y"),
        ("r:\n- a\n", "x", "r: x\n"),
    ],
)
def test_a_block_is_replaced_whatever_its_indent(before, data, after):
    document = Document(before, PATH)
    document.set(["r"], data)
    assert document.text == after
