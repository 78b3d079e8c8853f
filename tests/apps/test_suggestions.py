from typing import get_args

import pytest

from turnout.apps import usage
from turnout.apps.model import App, Category, Signs
from turnout.apps.suggestions import suggest
from turnout.config.edits import ProfileContents
from turnout.config.profiles import CATEGORIES
from turnout.core.errors import Failure
from turnout.core.usage import Tally, Usage


def app(name, category):
    signs = Signs(paths=(f"/opt/{name}",))
    rule = f"app:org.{name}"
    return App(id=rule[4:], name=name, category=category, source="desktop", rule=rule, signs=signs)


APPS = [app("fox", "browser"), app("chess", "game"), app("go", "game"), app("ed", "development")]


def proposed(counts=None, **profiles):
    return {s.rule: s.why for s in suggest(APPS, counts or Usage(), profiles, "default")}


def test_presets_know_every_category():
    assert get_args(Category) == CATEGORIES


def test_categories_suggest_only_what_changes_a_route_busiest_first():
    counts = Usage(apps={"go": Tally(7, 7)})
    found = proposed(counts, default=ProfileContents())
    assert list(found) == ["app:org.go -> direct", "app:org.chess -> direct"]
    assert "7 connections" in found["app:org.go -> direct"]
    inclusive = proposed(default=ProfileContents(mode="inclusive"))
    assert list(inclusive) == ["app:org.fox not private -> tunnel"]


def test_earlier_choices_outrank_categories():
    found = proposed(
        default=ProfileContents(rules=["app:chess -> far"]),
        work=ProfileContents(rules=["process:/opt/ed -> block"]),
    )
    assert list(found) == ["app:org.ed -> block", "app:org.go not private -> far"]
    assert "in profile work" in found["app:org.ed -> block"]


def test_names_need_use_and_no_rule():
    names = {"bank.example": 1, "shop.test": 1, "busy.example": 50, "rare.example": 2}
    tallies = {name: Tally(flows, flows) for name, flows in names.items()}
    counts = Usage(names=tallies | {"listed.example": Tally(99, 0), "a b.example": Tally(99, 99)})
    found = proposed(
        counts,
        default=ProfileContents(rules=["shop.example -> block"]),
        trip=ProfileContents(rules=["www.bank.example", "unused.example"]),
    )
    assert [rule for rule in found if not rule.startswith("app:")] == [
        "www.bank.example -> direct",
        "shop.test -> block",
        "busy.example -> direct",
    ]


def test_the_history_is_bounded_versioned_and_wiped(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_CONFIG", str(tmp_path / "config.yaml"))
    store, path = usage.UsageStore(tmp_path), tmp_path / "history.json"
    names = ["a.shop.co.uk", "shop.co.uk", "co.uk", "nas.local", "printer"]
    store.add({("fox", False): 2}, {(name, True): 4 for name in names})
    assert store.read() == Usage(apps={"fox": Tally(2, 0)}, names={"shop.co.uk": Tally(8, 8)})
    store.add({}, {(f"n{n}.example", True): 1 for n in range(2 * usage.MAX_NAMES)})
    assert len(store.read().names) <= usage.MAX_NAMES
    assert "shop.co.uk" in store.read().names
    path.write_text('{"version": 2}')
    with pytest.raises(Failure, match="another version"):
        store.add({("fox", False): 1}, {})
    assert path.read_text() == '{"version": 2}'
    store.wipe()
    assert (store.read(), path.exists()) == (Usage(), False)
