import pytest

from tests.control.served import SAFE_DNS
from tests.ui.tui.driving import opened
from turnout.config.store import ConfigStore
from turnout.storage.keys import keychain


class Home:
    """A configuration, a state folder and installed applications, with no daemon."""

    def __init__(self, folder):
        self.folder = folder
        self.config, self.state = folder / "config.yaml", folder / "state"
        self.configure()

    def configure(self, *rules, more=""):
        listed = "".join(f"    - {rule}\n" for rule in rules)
        self.config.write_text(f"{SAFE_DNS}split_tunnel:  # mine\n  rules:\n{listed}{more}")

    def load(self):
        return ConfigStore(self.config).load()

    def rules(self):
        return [rule.text for rule in self.load().active.rules]

    def open(self, size=(80, 24)):
        return opened(self.config, self.state, size)


@pytest.fixture
def home(tmp_path, monkeypatch):
    made = Home(tmp_path)
    monkeypatch.setenv("TURNOUT_CONFIG", str(made.config))
    monkeypatch.setenv("TURNOUT_STATE", str(made.state))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path / "share"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setattr(keychain, "may_ask", False)
    return made
