"""Changes are taken back, with their files, and without losing an edit made by hand."""

import base64
import time

import pytest

from turnout.config import archive, changes, edits, encryption
from turnout.config import store as store_module
from turnout.config.changes import ChangeLog
from turnout.config.edits import AddRule, UndoRequest
from turnout.config.errors import StaleRevision
from turnout.config.members import members_path
from turnout.config.source import read_content, read_source
from turnout.config.store import ConfigStore
from turnout.config.undoing import undone
from turnout.control.undo import preview_undo
from turnout.core.errors import BadInput, Failure
from turnout.storage.private import read_private, write_private
from turnout.storage.sealing import Key, Kind

TEXT = "# mine\nsplit_tunnel:\n  mode: inclusive\n  rules:\n    - a.example  # why\n"
SECRET = base64.b64encode(bytes(range(32))).decode()
WG_QUICK = f"""\
[Interface]
PrivateKey = {SECRET}
Address = 10.9.0.2/32
[Peer]
PublicKey = {base64.b64encode(bytes(range(1, 33))).decode()}
Endpoint = 127.0.0.1:9
AllowedIPs = 0.0.0.0/0
"""


@pytest.fixture
def store(tmp_path, monkeypatch):
    (path := tmp_path / "config.yaml").write_text(TEXT)
    monkeypatch.setenv("TURNOUT_CONFIG", str(path))
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path / "state"))
    return ConfigStore(path)


def edit(store, *wanted):
    with store.edit(edits.EditRequest(list(wanted))):
        pass


def undo(store, limited_by=None, **options):
    with undone(store, UndoRequest(**options), limited_by) as edited:
        return edited.summary


def by_hand(store, old, new):
    store.path.write_text(store.path.read_text().replace(old, new))


def rewrite(store, text):
    store.replace(read_content(store.path), text.encode())


def test_each_undo_goes_one_further_back_within_the_bound(store, monkeypatch):
    monkeypatch.setattr(changes, "MAX_CHANGES", 3)
    texts = []
    for name in "bcde":
        texts.append(store.path.read_text())
        edit(store, AddRule(f"{name}.example", "block"))
        edit(store, AddRule(f"{name}.example", "block"))  # no change
    for name in "edc":
        assert f"{name}.example is blocked" in undo(store)[0]
        assert store.path.read_text() == texts.pop()
    with pytest.raises(Failure, match="no change"):
        undo(store)


def test_an_edit_by_hand_is_kept_or_set_aside_by_force(store):
    edit(store, AddRule("b.example"))
    edit(store, AddRule("c.example"))
    token = preview_undo(store.path).token
    by_hand(store, "# mine", "history: false")
    with pytest.raises(StaleRevision):
        undo(store, token=token)
    assert "by hand" in undo(store)[-1]
    assert store.path.read_text() == TEXT.replace("# mine", "history: false") + "    - b.example\n"
    by_hand(store, "b.example", "b.example -> block")
    clashing = store.path.read_text()
    assert preview_undo(store.path).discards_hand_edit
    with pytest.raises(Failure, match="--force"):
        undo(store)
    undo(store, force=True)
    assert store.path.read_text() == TEXT
    assert store.path.with_name("config.yaml.old").read_text() == clashing


def test_a_rule_added_by_hand_does_not_land_in_another_profile(store):
    edit(store, edits.SaveProfile("one"))
    edit(store, edits.SaveProfile("two"))
    store.path.write_text(store.path.read_text() + "      - hand.example\n")
    with pytest.raises(Failure, match="by hand"):
        undo(store)


def test_an_ended_rule_is_neither_a_change_nor_an_edit_by_hand(store, monkeypatch):
    edit(store, AddRule("t.example", seconds=3600))
    edit(store, AddRule("b.example"))
    edit(store, AddRule("u.example", seconds=3600))
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    edit(store, edits.DropExpired())
    assert len(ChangeLog(store.path).records()) == 3
    [said] = undo(store)
    assert "b.example" in said and store.path.read_text() == TEXT


def test_files_come_back_and_no_secret_stays_plain(store, tmp_path):
    def holders():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return [path for path in files if SECRET.encode() in path.read_bytes()]

    url = "http://127.0.0.1:9/nodes"
    edit(
        store,
        edits.AddNode("office", wg_quick=WG_QUICK),
        edits.AddList("ads", contents=b"ads.example\n"),
        edits.AddSubscription("shop", url),
    )
    write_private(members := members_path("shop", url), SECRET.encode())
    edit(store, edits.RemoveNode("office"), edits.RemoveList("ads"), edits.RemoveNode("shop"))
    assert not list(tmp_path.glob("turnout-*")) and not members.exists() and holders()
    (holders()[0].parent / ".3.change.x.draft").write_text(SECRET)  # as a crash leaves it

    encryption.encrypt(store.path, tmp_path / "state", Key.new(Kind.KEY_FILE, b"k" * 64))
    assert preview_undo(store.path).token and not holders()
    undo(store)
    assert not holders() and read_source(store.path).key
    assert "office" in store.load().nodes and read_private(members) == SECRET.encode()
    assert next(tmp_path.glob("turnout-list-*")).read_bytes() == b"ads.example\n"

    encryption.decrypt(store.path, tmp_path / "state")
    undo(store)
    assert store.path.read_text() == TEXT and not holders() and not list(tmp_path.glob("turnout-*"))


def test_a_restore_is_taken_back_with_the_file_that_it_replaced(store, tmp_path):
    (listed := tmp_path / "ads.txt").write_text("old.example\n")
    rewrite(store, TEXT + "lists: {ads: ads.txt}\n")
    backup, _ = archive.collect(store.path, tmp_path / "state")
    listed.write_text("new.example\n")
    edit(store, AddRule("b.example"))
    before = store.path.read_text()
    plan = archive.plan(backup, tmp_path / "backup", store.path, tmp_path / "state", False)
    with archive.restored(plan, None, keep=False):
        assert listed.read_text() == "old.example\n"
    assert undo(store) == ["Took back: Restored a backup"]
    assert (store.path.read_text(), listed.read_text()) == (before, "new.example\n")


def test_a_crash_on_either_side_of_the_write_costs_no_step(store, monkeypatch):
    edit(store, AddRule("b.example"))
    edit(store, AddRule("c.example"))
    with monkeypatch.context() as crash:
        crash.setattr(ChangeLog, "forget_from", lambda *_: None)
        undo(store)
        crash.setattr(store_module, "write_source", lambda *_: None)
        edit(store, AddRule("d.example"))
    assert "b.example" in undo(store)[0] and store.path.read_text() == TEXT


def test_a_damaged_record_is_reported_and_can_be_skipped(store):
    edit(store, edits.SetHistory(False))
    edit(store, AddRule("b.example"))
    ChangeLog(store.path).records()[-1].write_bytes(b"\xc1")
    with pytest.raises(BadInput, match="damaged"):
        undo(store)
    undo(store, skip=True)
    undo(store)
    assert store.path.read_text() == TEXT + "    - b.example\n"


def test_only_the_owner_takes_back_who_is_admitted(store):
    rewrite(store, TEXT + "control: {users: [nobody]}\n")
    with pytest.raises(Failure, match=r"only root may change control\.users"):
        undo(store, limited_by=store.load())
    undo(store)
    assert store.path.read_text() == TEXT


@pytest.mark.parametrize(
    ("change", "caution"),
    [
        (AddRule("b.example"), "lets b.example go direct"),
        (edits.SetMode("exclusive"), "no rule matches goes direct"),
        (edits.SetKillSwitch("lockdown"), "weakens the kill switch"),
        (AddRule("b.example", "direct"), ""),
    ],
)
def test_the_preview_says_what_would_lose_protection(store, change, caution):
    edit(store, change)
    said = " ".join(preview_undo(store.path).cautions)
    assert caution in said and bool(said) == bool(caution)


def test_the_preview_warns_when_a_direct_rule_would_come_first(store):
    edit(store, AddRule("port:443", "direct", before=1))
    edit(store, edits.MoveRule("2", 1))
    [caution] = preview_undo(store.path).cautions
    assert "may take traffic of a.example" in caution
