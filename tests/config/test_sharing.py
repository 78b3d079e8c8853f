import base64
from pathlib import Path

import pytest

from turnout.config import edits, sharing
from turnout.config.errors import ConfigError
from turnout.config.profiles import Scope, contents_of
from turnout.config.store import ConfigStore

KEY = base64.b64encode(bytes(range(32))).decode()
WG_QUICK = (
    f"[Interface]\nPrivateKey = {KEY}\nAddress = 10.8.0.2/32\n"
    f"[Peer]\nPublicKey = {KEY}\nEndpoint = 127.0.0.1:9\nAllowedIPs = 10.8.0.0/16\n"
)
HEAD = "turnout_profile: 1\nname: trip\n"


def parse(text, renames=None, with_nodes=False):
    return sharing.parse_shared(text, Path("p.yaml"), Scope(["home"]), renames or {}, with_nodes)


def edit(path, *operations):
    with ConfigStore(path).edit(edits.EditRequest(list(operations))) as edited:
        return edited.config


def test_a_profile_and_its_wireguard_node_reach_another_file(tmp_path):
    (tmp_path / "wg.conf").write_text(WG_QUICK)
    (path := tmp_path / "a.yaml").write_text(
        "nodes: {office: wg.conf}\nsplit_tunnel:\n  enabled: false\n  mode: inclusive\n"
        "  rules: ['10.8.0.0/16 -> office', 'regexp:^a#,',"
        " {value: t.example, until: 2999-01-01 00:00Z}]\n"
        "  engines: {xray: {mode: exclusive}, wireguard: {rules: []}}\n"
    )
    source = edit(path, edits.SaveProfile("trip"))
    contents = contents_of(source.profiles["trip"])
    assert contents == contents_of(source.split_tunnel)
    assert len(source.profiles["trip"].rules) == 2
    secrets = sharing.node_secrets(path, sharing.nodes_needed(contents))
    text = sharing.export_text(sharing.export_data("trip", contents, secrets))
    shared = parse(text, with_nodes=True)
    target = edit(tmp_path / "b.yaml", *shared.nodes, edits.PutProfile("trip", shared.contents))
    assert (contents_of(target.profiles["trip"]), target.nodes) == (contents, source.nodes)

    mapped = parse(text, {"office": "home"}, with_nodes=True)
    assert (mapped.contents.rules[0], mapped.nodes) == ("10.8.0.0/16 -> home", [])
    with pytest.raises(ConfigError, match=r"p.yaml:8: .*'office'.*--with-nodes.*--map office=NEW"):
        parse(text)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "1: this is not an exported profile"),
        ("turnout_profile: 1\nname: a/b\n", "2: name must be .*--as"),
        ("turnout_profile: 2\nnew: 1\n", "1: version 2 is newer"),
        (HEAD + "rules:\n- a.example\n- port:99999\n", "5: "),
        (HEAD + "rules:\n- {value: a.example, until: 2999-01-01T00:00Z}\n", "4: .*until"),
        (HEAD + "geosite: dlc.dat\n", "3: unknown key 'geosite'"),
        (HEAD + "proxy: {address: 0.0.0.0}\n", "3: unknown key 'proxy'"),
        (HEAD + "nodes:\n  office: wg.conf\n", "4: node office"),
        (HEAD + "nodes:\n  office: {file: wg.conf}\n", "4: unknown key 'file'"),
    ],
)
def test_a_fault_is_refused_with_its_line(text, fault):
    with pytest.raises(ConfigError, match=f"p.yaml:{fault}"):
        parse(text, with_nodes=True)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (edits.SaveProfile("work"), "already a profile named work"),
        (edits.SaveProfile("a/b"), "cannot name a profile"),
        (edits.SaveProfile("Default"), "reserved"),
        (edits.UseProfile("wrok"), "did you mean 'work'"),
        (edits.DeleteProfile("default"), "cannot be deleted"),
        (edits.DeleteProfile("now"), "is in use"),
        (edits.PutProfile("x", edits.ProfileContents(rules=["a.example -> far"])), "'far'"),
        (edits.SavePreset("fun", ["toys"]), "each category must be one of"),
        (edits.SavePreset("fun", []), "needs categories"),
    ],
)
def test_a_refused_profile_edit_changes_nothing(tmp_path, operation, cause):
    text = "profiles:\n  work: {rules: [w.example]}\n  now:\nprofile: now\n"
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        edit(path, operation)
    assert path.read_text() == text
