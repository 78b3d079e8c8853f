"""A revision says nothing about the text to someone who cannot read the state folder."""

import pytest

from turnout.config import revision
from turnout.config.revision import KEY_FILE, hold_revision_key, revision_of

TEXT = "proxy: {users: {ann: summer}}\n"


@pytest.fixture
def new_process(monkeypatch):
    def begin(state):
        monkeypatch.setenv("TURNOUT_STATE", str(state))
        monkeypatch.setattr(revision, "_held_key", b"")
        return state

    return begin


def test_only_those_with_the_daemons_state_get_its_revision(tmp_path, new_process):
    hold_revision_key(state := new_process(tmp_path / "state"))
    given = revision_of(TEXT)
    assert given != revision_of(TEXT + "#")
    new_process(tmp_path / "another user's")
    assert revision_of(TEXT) != given
    new_process(state)  # a command, while no daemon runs
    assert revision_of(TEXT) == given
    hold_revision_key(new_process(state))  # a restart
    (state / KEY_FILE).unlink()
    assert revision_of(TEXT) == given


def test_a_key_that_cannot_be_stored_is_used_all_the_same(tmp_path, new_process):
    (new_process(tmp_path) / KEY_FILE).mkdir()
    unkeyed = revision_of(TEXT)
    hold_revision_key(tmp_path)
    assert revision_of(TEXT) != unkeyed
