"""Profiles, rules and encryption through the real daemon's API."""

import re
from pathlib import Path

import pytest

from tests.nodes.test_wg_quick import FILE, PRIVATE
from tests.system.test_api_refusals import CLOSED, start
from tests.ui.cli.test_config import KEYRING, exposed
from turnout.config.edits import AddNode, RemoveNode
from turnout.control import routes
from turnout.control.client import ControlClient
from turnout.control.messages import ExplainQuery, ProfileImport, ProfileQuery
from turnout.core.errors import BadInput, Failure
from turnout.storage.sealing import is_sealed

MANUAL = Path(__file__).parents[2] / "docs" / "api.md"


def test_a_profile_goes_out_and_comes_back(turnout):
    client = start(turnout, "a.example -> home", nodes=[("home", f"socks5://{CLOSED}")])
    text = client.call(routes.EXPORT_PROFILE, ProfileQuery("default")).text
    assert text == turnout("profile", "export")
    applied = client.call(routes.IMPORT_PROFILE, ProfileImport(text, "copy"))
    assert applied.summary[-1] == "Its rules use the nodes: home."
    with pytest.raises(BadInput, match="already a profile"):
        client.call(routes.IMPORT_PROFILE, ProfileImport(text, "copy", renames={"home": "block"}))
    client.call(routes.IMPORT_PROFILE, ProfileImport(text, "copy", True, renames={"home": "block"}))
    assert client.outline().profiles["copy"].rules == ["a.example -> block"]


def test_the_manuals_example_runs_and_hits_are_counted(turnout, lab, monkeypatch, capsys):
    site = lab.site()
    socks = turnout.serve("socks", site.v4, f"{site.v4} port:1", nodes=[])
    monkeypatch.setenv("TURNOUT_STATE", str(turnout.state))
    exec(re.search("```python\n(.*?)```", MANUAL.read_text(), re.S)[1], {})
    assert capsys.readouterr().out == "0\n"
    assert socks.route(site.v4) == "direct"
    hits = [(row.rule, row.hits) for row in ControlClient().rules().rules]
    assert hits == [(site.v4, 1), ("bank.example -> direct", 0)]


@pytest.mark.parametrize("place", ["keyring", "service"])
def test_encrypting_live_loses_nothing_and_the_next_start_has_the_key(turnout, lab, place):
    if place == "service":
        turnout.config = lab.folder / "etc" / "turnout" / "config.yaml"
        turnout.config.parent.mkdir(parents=True)
    (lab.folder / "ring.py").write_text(
        KEYRING.replace('f"{service}', f'f"{lab.folder}/{{service}}')
    )
    turnout.env |= {
        "TURNOUT_CONFIG": str(turnout.config),
        "PYTHONPATH": str(lab.folder),
        "PYTHON_KEYRING_BACKEND": "ring.Files",
    }
    early, late = lab.site("early.example"), lab.site("late.example")
    rules = [f"{site.name} -> direct" for site in (early, late)]
    machine = turnout.serve("gateway", *rules, "a.example -> block", mode="inclusive", nodes=[])
    client = ControlClient(turnout.state / "control.sock")
    client.apply(AddNode("wg", wg_quick=FILE))
    assert machine.resolve(early.name) == [early.v4]
    setup = client.call(routes.SETUP)
    assert (setup.fresh, setup.encrypted, setup.encryption_key) == (False, False, place)

    def plain():
        files = {*exposed(turnout.state, early.name, late.name), *exposed(lab.folder, PRIVATE)}
        return files | set(exposed(turnout.config.parent, "a.example -> block"))

    assert {"config.yaml", "learned.jsonl"} < plain()
    revision = client.status().revision
    assert client.call(routes.ENCRYPT).revision == revision
    assert machine.resolve(late.name) == [late.v4]
    assert plain() == set()
    assert client.call(routes.SETUP).encrypted
    assert "already encrypted" in client.call(routes.ENCRYPT).summary[0]
    client.apply(RemoveNode("wg"), revision=revision)

    turnout.kill()
    turnout.start()
    assert is_sealed(turnout.config.read_bytes())
    outcomes = client.explain([ExplainQuery(site.v4) for site in (early, late)])
    for site, outcome in zip((early, late), outcomes, strict=True):
        assert site.name in " ".join([*outcome.explanation.notes, outcome.explanation.name or ""])


def test_with_nowhere_to_keep_a_key_nothing_is_encrypted(turnout):
    client = start(turnout)
    before = turnout.config.read_bytes()
    setup = client.call(routes.SETUP)
    assert (setup.fresh, setup.encryption_key, setup.gateway_problem) == (True, None, None)
    assert "turnout config encrypt --passphrase" in setup.encryption_problem
    with pytest.raises(Failure, match="no system keyring"):
        client.call(routes.ENCRYPT)
    assert turnout.config.read_bytes() == before
