import pytest

from tests.nodes.test_wg_quick import FILE, PRIVATE
from turnout.config.edits import AddNode, EditRequest, RemoveNode
from turnout.config.errors import ConfigError
from turnout.config.store import ConfigStore
from turnout.nodes.wireguard import parse_wg_quick


@pytest.fixture
def store(tmp_path):
    (tmp_path / "config.yaml").write_text("nodes:\n  office: office.conf\n")
    (tmp_path / "office.conf").write_text(FILE.replace("0.0.0.0/0", "10.0.0.0/8"))
    return ConfigStore(tmp_path / "config.yaml")


def edit(store, *edits):
    with store.edit(EditRequest(list(edits))) as edited:
        return edited


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_beside_the_config_is_read_in_any_encoding(store, tmp_path, encoding):
    (tmp_path / "office.conf").write_bytes(f"# Zürich\r\n{FILE}".encode(encoding))
    assert store.load().nodes["office"] == parse_wg_quick(FILE)


def test_an_error_names_the_nodes_own_file(store, tmp_path):
    (tmp_path / "office.conf").write_text(f"{FILE}PostUp = id\n")
    with pytest.raises(ConfigError, match=r"office\.conf:9: PostUp"):
        store.load()


def test_an_added_file_is_copied_privately_and_only_copies_are_deleted(store, tmp_path):
    assert edit(store, AddNode("home", wg_quick=FILE)).config.selected == "home"
    assert "already there" in edit(store, AddNode("home", wg_quick=FILE)).summary[0]
    [copy] = tmp_path.glob("turnout-node-*")
    assert copy.stat().st_mode & 0o777 == 0o600 and PRIVATE not in store.path.read_text()
    assert store.load().nodes["home"] == parse_wg_quick(FILE)
    edit(store, RemoveNode("home"), RemoveNode("office"))
    assert [path.name for path in tmp_path.glob("*.conf")] == ["office.conf"]


def test_an_edit_takes_no_path_and_a_refused_one_leaves_no_copy(store, tmp_path):
    with pytest.raises(ConfigError, match="not a share link"):
        edit(store, AddNode("home", str(tmp_path / "office.conf")))
    with pytest.raises(ConfigError, match="no node named"):
        edit(store, AddNode("home", wg_quick=FILE), RemoveNode("nothing"))
    assert not list(tmp_path.glob("turnout-node-*"))
