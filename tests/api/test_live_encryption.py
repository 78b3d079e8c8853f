import os
import threading

import pytest

from turnout.api import live_encryption
from turnout.api.handlers import configuration
from turnout.config.loader import load_config
from turnout.core.errors import BadInput, Failure
from turnout.storage.private import PrivateLog, read_private, write_private
from turnout.storage.sealing import is_sealed

TEXT = "history: true\n"


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "etc" / "turnout" / "config.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(TEXT)
    monkeypatch.setenv("TURNOUT_CONFIG", str(path))
    monkeypatch.setattr("turnout.storage.private._chosen_config", None)
    return path


def test_what_is_written_meanwhile_is_kept_and_sealed(config, tmp_path):
    state, done, lines = tmp_path / "state", threading.Event(), []
    log = PrivateLog(state / "names.jsonl", b"")

    def write():
        while not done.wait(0.0005):
            lines.append(b"%d\n" % len(lines))
            log.append(lines[-1])
            write_private(state / "last", lines[-1])

    writer = threading.Thread(target=write)
    writer.start()
    try:
        assert live_encryption.encrypt(config, state)[1] == []
    finally:
        done.set()
        writer.join()
    log.append(b"end\n")
    log.close()
    assert read_private(state / "names.jsonl") == b"".join([*lines, b"end\n"])
    assert read_private(state / "last") == lines[-1]
    assert all(is_sealed((state / name).read_bytes()) for name in ("names.jsonl", "last"))


def test_a_service_that_cannot_store_its_key_says_what_to_run(config, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # as in a unit that gives it no key folder
    setup = configuration.setup_of(load_config(config))
    assert setup.encryption_key is None
    assert "sudo turnout service install" in setup.encryption_problem
    with pytest.raises(Failure, match="may not write"):
        live_encryption.encrypt(config, tmp_path)
    assert config.read_text() == TEXT


@pytest.mark.parametrize("text", ["", "nonsense: 1\n"])
def test_a_broken_file_is_not_encrypted(config, tmp_path, text):
    config.write_text(text)
    with pytest.raises(BadInput):
        live_encryption.encrypt(config, tmp_path)
    assert config.read_text() == text
