import os
import subprocess
import sys

import msgspec
import pytest

from turnout.config import edits, encryption
from turnout.config.edits import AddNode, AddRule, EditRequest, MoveRule, RemoveNode, RemoveRule
from turnout.config.errors import ConfigError
from turnout.config.source import STARTER, read_content
from turnout.config.store import ConfigStore, StaleRevision
from turnout.storage import files
from turnout.storage.sealing import Key, Kind

LINK = "socks5://bob:hunter2@127.0.0.1:9"
TEXT = f"""\
# mine
nodes:
  home: {LINK}
split_tunnel:
  rules:
    - a.example   # first
    - B.example. -> home
"""


@pytest.fixture
def store(tmp_path):
    (tmp_path / "config.yaml").write_text(TEXT)
    return ConfigStore(tmp_path / "config.yaml")


def edit(store, *operations, revision=None):
    with store.edit(EditRequest(list(operations), revision)) as edited:
        pass
    assert store.load() == edited.config
    return edited.summary


def rules(store):
    return [rule.text for rule in store.load().active.rules]


def test_adding_says_where_the_traffic_goes(store):
    assert edit(store, AddRule("Bank.Example")) == ["Added rule 3: bank.example goes direct"]
    assert store.path.read_text() == TEXT + "    - bank.example\n"
    assert store.path.stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(store.path.parent)) == [".config.yaml.changes", "config.yaml"]


def test_adding_a_known_condition(store):
    assert "already there" in edit(store, AddRule("b.example", via="home"))[0]
    assert store.path.read_text() == TEXT
    assert edit(store, AddRule("a.example", via="block")) == [
        "Changed the action of rule 1: a.example is blocked"
    ]
    assert "- a.example -> block   # first" in store.path.read_text()


@pytest.mark.parametrize("spelling", ["2", "b.example", "*.b.example -> home", "domain:B.example"])
def test_removing_by_any_spelling(store, spelling):
    edit(store, RemoveRule(spelling))
    assert rules(store) == ["a.example"]


def test_order_mode_and_clearing(store):
    edit(store, AddRule("fe80::", before=1), MoveRule("b.example", 1))
    assert rules(store) == ["b.example -> home", "fe80::", "a.example"]
    edit(store, edits.SetMode("inclusive"), edits.SetEnabled(False), edits.ClearRules())
    profile = store.load().active
    assert (profile.mode, profile.enabled, profile.rules) == ("inclusive", False, ())


def test_rule_edits_act_on_the_active_profile(store):
    store.path.write_text(TEXT + "profiles:\n  work:\nprofile: work\n")
    edit(store, AddRule("c.example"))
    assert rules(store) == ["c.example"]
    assert len(store.load().split_tunnel.rules) == 2


def test_nodes(store):
    request = [AddNode("spare", LINK), edits.UseNode("spare")]
    summary = edit(store, *request)
    assert store.load().selected == "spare"
    assert "hunter2" not in repr(summary) + repr(request)
    assert edit(store, RemoveNode("spare")) == [
        "Removed node spare: tunnel traffic goes through home"
    ]


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (AddRule("10.0.0.0/33"), "10.0.0.0/33"),
        (AddRule("c.example", via="hme"), "did you mean 'home'"),
        (AddRule("c.example -> block", via="direct"), "pick one"),
        (AddRule("c.example", before=0), "from 1 to 4"),
        (AddRule("list:absent"), "no list named"),
        (RemoveRule("a.example -> block"), "rule 1 is 'a.example'"),
        (MoveRule("1", 9), "from 1 to 3"),
        (AddNode("home", "http://127.0.0.1:9"), "already a node"),
        (AddNode("block", LINK), "reserved"),
        (RemoveNode("home"), "config.yaml:7: node home is used"),
        (edits.UseNode("away"), "no node named"),
    ],
)
def test_a_bad_operation_undoes_the_whole_request(store, operation, cause):
    with pytest.raises(ConfigError, match=cause):
        edit(store, AddRule("ok.example"), operation)
    assert store.path.read_text() == TEXT


def test_an_edit_can_repair_a_file_but_not_leave_it_broken(store):
    store.path.write_text(TEXT + "    - 10.0.0.0/33\n")
    with pytest.raises(ConfigError, match=r"config\.yaml:8: "):
        edit(store, AddRule("c.example", before=1))
    edit(store, RemoveRule("10.0.0.0/33"))
    assert store.path.read_text() == TEXT


def test_raising_abandons_the_edit(store):
    with pytest.raises(OSError, match="in use"), store.edit(EditRequest([edits.ClearRules()])):
        raise OSError("in use")
    assert store.path.read_text() == TEXT


def test_a_changed_file_is_never_overwritten(store):
    revision = store.load().revision
    edit(store, AddRule("c.example"), revision=revision)
    with pytest.raises(StaleRevision):
        edit(store, AddRule("d.example"), revision=revision)
    with pytest.raises(StaleRevision), store.edit(EditRequest([edits.ClearRules()])):
        store.path.write_text("# by hand\n")
    assert store.path.read_text() == "# by hand\n"


def test_a_missing_file_starts_from_the_starter(tmp_path):
    first, second = (ConfigStore(tmp_path / name / "new" / "config.yaml") for name in "ab")
    assert (first.ensure(), first.ensure()) == (True, False)
    assert "refused until a node is added" in edit(second, AddRule("a.example"))[0]
    edit(second, AddNode("home", LINK), RemoveNode("home"), RemoveRule("1"))
    assert first.path.read_text() == second.path.read_text() == STARTER


def test_a_link_and_the_encoding_survive(store, tmp_path):
    def saved(text):
        return text.replace("\n", "\r\n").encode("utf-16")

    store.path.write_bytes(saved(TEXT))
    (link := tmp_path / "link.yaml").symlink_to(store.path)
    edit(ConfigStore(link), AddRule("c.example"))
    assert link.is_symlink()
    assert store.path.read_bytes() == saved(TEXT + "    - c.example\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="changing an owner needs root")
def test_root_leaves_files_to_their_owner(store, tmp_path):
    os.chown(store.path, 4321, 4322)
    edit(store, AddRule("c.example"))
    assert (store.path.stat().st_uid, store.path.stat().st_gid) == (4321, 4322)
    (home := tmp_path / "home").mkdir()
    os.chown(home, 4321, 4322)
    ConfigStore(path := home / "turnout" / "config.yaml").ensure()
    assert path.stat().st_uid == path.parent.stat().st_uid == 4321


WRITER = """
import pathlib, sys
from turnout.config.edits import AddRule, EditRequest
from turnout.config.store import ConfigStore
for n in range(15):
    request = EditRequest([AddRule(f"n{n}.w{sys.argv[2]}.example")])
    with ConfigStore(pathlib.Path(sys.argv[1])).edit(request):
        pass
"""


def test_concurrent_edits_lose_nothing(tmp_path):
    store = ConfigStore(tmp_path / "new" / "config.yaml")
    command = [sys.executable, "-c", WRITER, store.path]
    writers = [subprocess.Popen([*command, str(n)]) for n in range(4)]
    assert [writer.wait(60) for writer in writers] == [0] * 4
    assert len(set(rules(store))) == 60


def test_requests_travel_as_json_and_refuse_unknown_fields():
    request = EditRequest([AddRule("a.example", before=1), edits.ClearRules()], "abc")
    assert msgspec.json.decode(msgspec.json.encode(request), type=EditRequest) == request
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(b'{"edits": [{"op": "ClearRules", "path": "x"}]}', type=EditRequest)


BY_HAND = TEXT + "    - hand.example\n"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs an atomic exchange")


def save_by_hand(path, how, text=BY_HAND):
    if how == "in place":
        path.write_text(text)
    else:
        (new := path.with_name("new")).write_text(text)
        new.replace(path)


def before_calls(monkeypatch, owner, name, *actions):
    real, left = getattr(owner, name), list(actions)

    def interrupted(*arguments):
        if left:
            left.pop(0)()
        return real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


WRITERS = {
    "edit": lambda store: edit(store, AddRule("c.example", "block")),
    "replace": lambda store: store.replace(read_content(store.path), b"{}\n"),
    "encrypt": lambda store: encryption.encrypt(
        store.path, store.path.parent / "state", Key.new(Kind.PASSPHRASE, b"correct horse")
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("how", ["in place", "by renaming"])
@pytest.mark.parametrize("step", ["fsync", pytest.param("_swap", marks=on_linux)])
def test_a_hand_edit_at_the_last_moment_stays(store, monkeypatch, writer, how, step):
    owner = os if step == "fsync" else files
    before_calls(monkeypatch, owner, step, lambda: save_by_hand(store.path, how))
    with pytest.raises(StaleRevision, match="changed meanwhile"):
        WRITERS[writer](store)
    assert store.path.read_text() == BY_HAND
    assert os.listdir(store.path.parent) == ["config.yaml"]


@on_linux
def test_an_editor_that_has_opened_the_file_does_not_write_to_a_deleted_one(store):
    with store.path.open("a") as file:
        with pytest.raises(StaleRevision, match="being written"):
            edit(store, AddRule("c.example", "block"))
        file.write("    - hand.example\n")
    assert store.path.read_text() == BY_HAND


@on_linux
def test_two_hand_edits_around_the_exchange_are_both_kept(store, monkeypatch):
    from turnout.storage import exchange_linux

    texts = BY_HAND, BY_HAND + "# later\n"
    saves = (lambda text=text: save_by_hand(store.path, "by renaming", text) for text in texts)
    before_calls(monkeypatch, exchange_linux, "exchange", *saves)
    with pytest.raises(StaleRevision, match=r"config\.yaml\.unsaved"):
        edit(store, AddRule("c.example", "block"))
    assert {path.read_text() for path in store.path.parent.iterdir()} == set(texts)


def test_the_starter_does_not_replace_a_file_that_has_just_appeared(tmp_path, monkeypatch):
    path = tmp_path / "config.yaml"
    before_calls(monkeypatch, os, "link", lambda: path.write_text(BY_HAND))
    assert not ConfigStore(path).ensure()
    assert path.read_text() == BY_HAND
