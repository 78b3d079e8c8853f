"""An encrypted configuration on its way to the service and back, staged under a folder."""

import os
import subprocess
import sys

from tests.nodes.test_wg_quick import FILE, PRIVATE
from turnout.config.changes import Change, ChangeLog
from turnout.config.source import Source, write_source
from turnout.service import install
from turnout.service.layout import Layout
from turnout.storage.keys import keychain
from turnout.storage.sealing import Key, Kind


def test_the_service_gets_the_key_and_not_the_passphrase(tmp_path):
    layout, user = Layout(tmp_path), install.User("root", 0, tmp_path / "home")
    key = keychain.hold(Key.new(Kind.PASSPHRASE, b"correct horse"))
    write_source(user.config, Source("nodes: {office: office.conf}\n", key=key), overwrite=True)
    user.config.with_name("office.conf").write_text(FILE)
    ChangeLog(layout.config).add(Change(0, [], PRIVATE, ""), None)  # of an earlier, plain service

    install.write_adopted(
        install.prepare_adoption(user.config, layout.config, user), layout.config, layout.state
    )
    stored = b"".join(p.read_bytes() for p in (tmp_path / "etc").rglob("*") if p.is_file())
    assert not any(secret in stored for secret in (b"horse", b"office", PRIVATE.encode()))
    key_file = tmp_path / "etc/credstore/turnout.key"
    assert key_file.stat().st_mode & 0o777 == 0o600
    check = [sys.executable, "-m", "turnout", "check", "--config"]
    subprocess.run([*check, layout.config], check=True)

    folder = install.hand_back(layout.config.parent, user)
    assert install.hand_back_key(layout.config, folder) is None and not key_file.exists()
    environment = os.environ | {"TURNOUT_PASSPHRASE": "correct horse"}
    subprocess.run([*check, folder / "config.yaml"], env=environment, check=True)
