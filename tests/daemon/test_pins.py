"""A restart never turns a command of `exec` loose without saying so."""

import os

import pytest

from turnout.apps.owners.lookup import Owners
from turnout.daemon.overrides import Pins


@pytest.fixture
def pins(tmp_path):
    owners = Owners(lambda _users: [])
    yield Pins(tmp_path, owners)
    owners.close()


@pytest.mark.parametrize("text", ['{"version":2,"commands":[[PID,1,"tunnel"]]}', '{"vers'])
def test_a_newer_or_damaged_file_is_reported(pins, tmp_path, caplog, text):
    (tmp_path / "exec.json").write_text(text.replace("PID", str(os.getpid())))
    assert pins.recall() == ()
    assert "exec.json" in caplog.text and "follows the rules" in caplog.text


def test_no_file_is_no_news(pins, caplog):
    assert pins.recall() == () and not caplog.text
