"""The entry in the desktop's menu that opens the web app."""

from pathlib import Path

from turnout.service.layout import PROGRAM, Layout
from turnout.storage.files import write_atomically

ENTRY = Path("/usr/local/share/applications/turnout.desktop")
ICON = Path("/usr/local/share/pixmaps/turnout.svg")

ICON_SOURCE = Path(__file__).parent.parent / "ui/web/static/icon.svg"


def entry(program: Path, icon: str) -> str:
    """The text of the desktop entry. `icon` is a path, or a name in the icon theme."""
    return f"""\
[Desktop Entry]
Type=Application
Name=Turnout
GenericName=Split tunnelling
Comment=Choose which apps use the VPN
Keywords=VPN;proxy;tunnel;WireGuard;
Categories=Network;
Icon={icon}
TryExec={program}
Exec={program} web --from-launcher
Terminal=false
"""


def files(layout: Layout) -> list[Path]:
    return [layout.at(ENTRY), layout.at(ICON)]


def install(layout: Layout) -> str:
    """The service does not need it, so a failure is only reported."""
    # The icon is named by its path, so that no theme's cache has to be rebuilt.
    contents = entry(PROGRAM, str(ICON)).encode(), ICON_SOURCE.read_bytes()
    for path, data in zip(files(layout), contents, strict=True):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # a link there must not be followed
            write_atomically(path, data, 0o644)
        except OSError as error:
            return f"Added no launcher, as {path} cannot be written ({error.strerror})."
    return "Added Turnout to the desktop's menu; it runs `turnout web`."
