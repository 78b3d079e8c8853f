import os
import sys

import pytest

from tests.lists.test_geodata import field, site
from turnout import Facts
from turnout.lists import cache, loading
from turnout.lists.loading import SetLoader
from turnout.lists.source import Source


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "compiled").mkdir()
    return tmp_path / "compiled"


def write_list(path, count):
    path.write_text("not a name\n" + "".join(f"name{n}.example\n" for n in range(count)))
    return Source(str(path))


def load(folder, source):
    return SetLoader(lambda: folder).load([source])[source]


def assert_whole(loaded, count):
    assert len(loaded.members) == count
    assert loaded.members.entries(Facts(name="www.name7.example")) == ["domain:name7.example"]
    assert [entry[:2] for entry in loaded.report.skipped.examples] == [(1, "not a name")]


def test_a_big_list_is_compiled_by_a_child_and_then_cached(tmp_path, folder, monkeypatch):
    source = write_list(tmp_path / "big.txt", 5000)
    monkeypatch.delattr(loading, "compile_source")
    assert_whole(load(folder, source), 5000)
    assert_whole(load(tmp_path / "no" / "such" / "folder", source), 5000)
    monkeypatch.delattr(loading, "compile_apart")
    assert_whole(load(folder, source), 5000)


def test_it_is_compiled_here_when_no_child_can_start(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    assert_whole(load(folder, write_list(tmp_path / "big.txt", 5000)), 5000)


@pytest.mark.parametrize("count", [10, 500])
def test_a_set_is_reused_until_its_file_changes(tmp_path, folder, count):
    source, loader = write_list(tmp_path / "a.txt", count), SetLoader(lambda: folder)
    first = loader.load([source])[source]
    assert loader.load([source])[source] is first
    write_list(tmp_path / "a.txt", count + 1)
    assert_whole(loader.load([source])[source], count + 1)
    assert_whole(first, count)
    assert len(list(folder.iterdir())) == (count == 500)


def test_a_damaged_entry_is_replaced(tmp_path, folder):
    source = write_list(tmp_path / "a.txt", 500)
    load(folder, source)
    [entry] = folder.iterdir()
    good = entry.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, 8, 12, 60, 999)]
    for damaged in (b"", good[:10], good[:-1], *flipped):
        entry.write_bytes(damaged)
        assert_whole(load(folder, source), 500)
        assert entry.read_bytes() == good


def test_unused_entries_are_pruned(tmp_path, folder, monkeypatch):
    old, kept, new = (write_list(tmp_path / name, 500) for name in "abc")
    SetLoader(lambda: folder).load([old, kept])
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    load(folder, kept)
    load(folder, new)
    assert len(list(folder.iterdir())) == 2
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    assert_whole(load(folder, new), 500)
    assert list(folder.iterdir()) == []


def test_each_category_has_its_own_entry(tmp_path, folder):
    many = b"".join(site(2, b"name%d.example" % n) for n in range(3000))
    path = tmp_path / "sites.dat"
    path.write_bytes(field(1, field(1, b"A") + many) + field(1, field(1, b"B") + site(2, b"b")))
    sources = [Source(str(path), "geosite", code) for code in "abc"]
    for _ in range(2):
        a, b, c = map(SetLoader(lambda: folder).load(sources).get, sources)
        assert (len(a.members), len(b.members), len(list(folder.iterdir()))) == (3000, 1, 2)
        assert "has no geosite:c" in str(c) and c.lacks_category


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n<!DOCTYPE html>\n" + b"<p>\n" * 20_000, "HTML page"),
        (b"\x1f\x8b\x08\0", "not a text file"),
        (b"404: Not Found\n", "no entry can be used"),
    ],
    ids=["missing", "html", "binary", "other format"],
)
def test_errors_name_the_file_and_the_cause(tmp_path, folder, content, cause):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    message = str(load(folder, Source(str(tmp_path / "a.txt"))))
    assert message.startswith(f"{tmp_path / 'a.txt'}: ")
    assert cause in message
