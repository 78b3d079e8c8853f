"""What is not the whole list never takes the place of one that tunnels."""

import asyncio
import socket

import pytest

from tests.list_server import list_server
from turnout import Facts
from turnout.config.compiled import build_classifier
from turnout.config.errors import ConfigError
from turnout.config.feeds import feeds_of
from turnout.config.store import ConfigStore
from turnout.core.protocols import Stream
from turnout.router.snapshot import Snapshot
from turnout.upstream.updating import update

WHOLE = b"a.example\nb.example\nwork.example\n"
NO_LENGTH = b"HTTP/1.0 200 OK\r\n\r\n"


@pytest.fixture
def web():
    with list_server() as server:
        yield server


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path / "state"))

    def load(source):
        path = tmp_path / "config.yaml"
        rules = "split_tunnel: {mode: inclusive, rules: ['list:work']}"
        path.write_text(f"lists: {{work: '{source}'}}\n{rules}\n")
        return ConfigStore(path).load()

    return load


def serve(web, config, *pages):
    """Updates the list from one page for each request, and returns the error."""
    waiting = list(pages)

    async def connect(host, port):
        web.pages["/a"] = waiting.pop(0)
        return Stream(socket.create_connection((host, port)))

    return asyncio.run(update(feeds_of(config)[0], connect)).error


def action(config, classifier=None):
    snapshot = Snapshot(config, classifier or build_classifier(config))
    return snapshot.decide(Facts("work.example", "192.0.2.7")).safest.action


@pytest.mark.parametrize("has_copy", [False, True])
@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ([b"error"], "one word"),
        ([b'"not_found"\r\n'], "one word"),
        ([b"We are down. See\nstatus.example\nfor news\n"], "mostly not entries"),
        ([b" \r\n"], "download is empty"),
        ([NO_LENGTH + WHOLE[:10], NO_LENGTH + WHOLE], "cut short"),
        ([NO_LENGTH + WHOLE[:15], NO_LENGTH + WHOLE[:20]], "cut short"),
    ],
)
def test_a_notice_or_a_part_is_refused(web, configure, has_copy, pages, cause):
    config = configure(f"{web.url}/a")
    if has_copy:
        assert serve(web, config, WHOLE) is None
    assert cause in serve(web, config, *pages)
    assert action(config) == "tunnel"


def test_the_same_cut_twice_is_seen_from_the_old_copy(web, configure):
    config = configure(f"{web.url}/a")
    assert serve(web, config, WHOLE) is None
    assert "middle of a line" in serve(web, config, *[NO_LENGTH + WHOLE[:15]] * 2)


@pytest.mark.parametrize(
    "page", [b"test.\n", b"test\ninvalid\n", b"My list\na.example\n", NO_LENGTH + WHOLE[:19]]
)
def test_a_list_that_really_shrinks_is_taken(web, configure, page):
    config = configure(f"{web.url}/a")
    assert serve(web, config, WHOLE) is None
    assert serve(web, config, page, page) is None
    assert action(config) == "direct"


@pytest.mark.parametrize("blank", [b"", b"\xef\xbb\xbf\r\n", b"\0" * 8192], ids=len)
def test_a_file_that_goes_blank_keeps_its_entries(configure, tmp_path, blank):
    (file := tmp_path / "work.txt").write_bytes(WHOLE)
    config = configure(file)
    running = build_classifier(config)
    file.write_bytes(blank)
    assert action(config, build_classifier(config, running, unattended=True)) == "tunnel"
    with pytest.raises(ConfigError, match=r"work\.txt: the file is empty"):
        build_classifier(config, running)
    file.write_text("# none for now\n")
    assert action(config) == "direct"
