import time

import pytest

from turnout.config.errors import ConfigError
from turnout.config.source import Source, read_source, write_source
from turnout.config.store import ConfigStore
from turnout.storage import private
from turnout.storage.keys import keychain
from turnout.storage.learned import LearnedStore, learned_file
from turnout.storage.sealing import Header, Key, Kind, SealError, header_of


@pytest.fixture(scope="module")
def key():
    return keychain.hold(Key.new(Kind.PASSPHRASE, b"right"))


@pytest.fixture
def config(tmp_path, key):
    write_source(path := tmp_path / "config.yaml", Source("kill_switch: on\n", key=key))
    private.use_config(path)
    yield path
    private.use_config(None)


def test_every_cut_and_every_altered_byte_is_called_damage(config):
    whole = config.read_bytes()
    assert read_source(config).text == "kill_switch: on\n"
    cuts = [whole[:at] for at in range(len(whole))]
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for data in [*cuts, *flips, whole + b"\n", bytes(len(whole))]:
        config.write_bytes(data)
        with pytest.raises(ConfigError, match="damaged"):
            read_source(config)
    config.unlink()
    with pytest.raises(ConfigError, match="is gone"):
        ConfigStore(config).ensure()
    assert not config.exists()


def test_a_file_cannot_ask_for_unbounded_work(key):
    with pytest.raises(SealError, match="upgrade"):
        header_of(Header(Kind.PASSPHRASE, 40, key.header.salt, key.header.proof).encode())


def test_state_follows_the_configuration(config, tmp_path):
    path = tmp_path / "state/usage.json"
    private.write_private(path, b"firefox")
    assert b"firefox" not in path.read_bytes() and path.stat().st_mode & 0o777 == 0o600
    assert private.read_private(path) == b"firefox"
    write_source(config, Source(), overwrite=True)
    private.write_private(path, b"steam")
    assert path.read_bytes() == b"steam"
    assert private.private_files(path.parent) == [path]


def test_state_of_another_key_is_kept(config, tmp_path):
    path, foreign = tmp_path / "usage.json", Key.new(Kind.KEY_FILE, b"other").seal(b"theirs")
    path.write_bytes(foreign)
    with pytest.raises(OSError, match="needs its key"):
        private.read_private(path)
    private.write_private(path, b"ours")
    assert (tmp_path / "usage.json.other-key").read_bytes() == foreign


def test_the_learned_log_is_appended_to_and_survives_a_torn_end(config, tmp_path):
    seen = [("address", f"192.0.2.{n}", "bank.example", time.time() + 99) for n in range(3)]
    store, path = LearnedStore(tmp_path), learned_file(tmp_path)
    store.rewrite(seen[:1])
    start = path.read_bytes()
    store.append(seen[1:2])
    store.append(seen[2:])
    store.close()
    whole = path.read_bytes()
    assert whole.startswith(start) and b"bank" not in whole
    assert store.read() == seen
    path.write_bytes(whole[:-5])
    assert store.read() == seen[:2]
