"""Where the service's files go."""

from dataclasses import dataclass
from pathlib import Path

from turnout.storage.paths import SYSTEM_CONFIG, SYSTEM_STATE

PROGRAM_FOLDER = Path("/opt/turnout")
PROGRAM = PROGRAM_FOLDER / "bin/turnout"
COMMAND_LINK = Path("/usr/local/bin/turnout")
UNIT_FOLDER = Path("/etc/systemd/system")
PACKAGE_FOLDER = Path("/usr/lib/turnout")
PACKAGE_PROGRAM = Path("/usr/bin/turnout")
PACKAGE_UNIT_FOLDER = Path("/usr/lib/systemd/system")
SERVICE = "turnout.service"
GUARD = "turnout-guard.service"
ENABLING_LINK = UNIT_FOLDER / "multi-user.target.wants" / SERVICE
USER_UNIT_FOLDER = Path("systemd/user")  # in ~/.config
USER_ENABLING_LINK = Path("default.target.wants", SERVICE)  # in that folder


@dataclass(frozen=True, slots=True)
class Layout:
    root: Path = Path("/")

    @property
    def staged(self) -> bool:
        """Under another root only files change: no service manager and no network is touched."""
        return self.root != Path("/")

    @property
    def packaged(self) -> bool:
        """Whether the Debian package is installed. The service then uses its program and units."""
        return self.at(PACKAGE_FOLDER / "pyvenv.cfg").is_file()

    @property
    def config(self) -> Path:
        return self.at(SYSTEM_CONFIG)

    @property
    def state(self) -> Path:
        return self.at(SYSTEM_STATE)

    def at(self, path: Path) -> Path:
        return self.root / path.relative_to("/")
