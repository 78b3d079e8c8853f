"""The service under systemd, from the Debian package or from a copy of the program.

Only `stop` and `before_package_removal` open the kill switch. Every other change of program or
units ends in a restart, which keeps it closed.
"""

import asyncio
import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from turnout.core.errors import Failure
from turnout.dns.resolved_linux import flush_caches
from turnout.service import commands, down_linux, program_copy, systemd
from turnout.service.down import take_down
from turnout.service.layout import (
    COMMAND_LINK,
    ENABLING_LINK,
    PACKAGE_UNIT_FOLDER,
    PROGRAM,
    PROGRAM_FOLDER,
    SERVICE,
    UNIT_FOLDER,
    Layout,
)
from turnout.storage.files import write_atomically
from turnout.storage.paths import state_dir

DESKTOP_ENTRY = Path("/usr/local/share/applications/turnout.desktop")
ICON = Path("/usr/local/share/pixmaps/turnout.svg")

ICON_SOURCE = Path(__file__).parent.parent / "ui/web/static/icon.svg"

NETWORK_MANAGER_FILE = Path("/etc/NetworkManager/conf.d/turnout.conf")
NMCLI_SECONDS = 300
_REMOVED = "package-removed"  # in the state folder: the service stopped only for that reason
_AFTER_A_FAILED_START = (
    "The kill switch may be closed. `sudo turnout doctor` and `journalctl -u turnout` say why it "
    "failed, and `sudo turnout down` opens the network"
)


def desktop_entry(program: Path, icon: str) -> str:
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


def _launcher_files(layout: Layout) -> list[Path]:
    return [layout.at(DESKTOP_ENTRY), layout.at(ICON)]


def _add_launcher(layout: Layout) -> str:
    """Adds the web app to the desktop's menu. A failure is only reported."""
    # The icon is named by its path, so that no theme's cache has to be rebuilt.
    contents = desktop_entry(PROGRAM, str(ICON)).encode(), ICON_SOURCE.read_bytes()
    for path, data in zip(_launcher_files(layout), contents, strict=True):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # a link there must not be followed
            write_atomically(path, data, 0o644)
        except OSError as error:
            return f"Added no launcher, as {path} cannot be written ({error.strerror})."
    return "Added Turnout to the desktop's menu; it runs `turnout web`."


class Systemd:
    config_folder = ".config/turnout"
    copies_python = False
    search_path = systemd.SERVICE_PATH

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._is_managed = not layout.staged and systemd.is_running()
        self._units = systemd.units(PROGRAM, program_copy.base_interpreter())
        self.folder = layout.at(UNIT_FOLDER)
        self.files = [
            layout.at(ENABLING_LINK),
            *(self.folder / f"{name}{end}" for name in self._units for end in ("", ".d")),
            *_launcher_files(layout),
            layout.at(NETWORK_MANAGER_FILE),
        ]

    def is_installed(self) -> bool:
        if self._layout.packaged:  # its units are there in any case
            return self._is_enabled() or self._layout.config.parent.exists()
        return bool(self._present())

    def rival_pid(self) -> int | None:
        running = down_linux.gateway_pid() if self._is_managed else None
        if running and _service_property("MainPID") != str(running):
            return running
        return None

    def enable(self) -> Iterator[str]:
        layout = self._layout
        if layout.packaged:
            self._enable_unit(PACKAGE_UNIT_FOLDER)
            yield f"Enabled the package's {SERVICE}."
            yield from self._remove_units_of_copy()
        else:
            yield from self._write_units_of_copy()
        if self._is_managed:
            systemd.systemctl("daemon-reload")
            yield from _reload_network_manager()
            try:
                systemd.systemctl("restart", SERVICE)
            except Failure as error:
                raise Failure(f"{error}\n{_AFTER_A_FAILED_START}") from None
            yield f"Started {SERVICE}."
        else:
            yield f"Started nothing: {'--root was given' if layout.staged else 'no systemd runs'}."
        if layout.packaged:
            yield from self._remove_copy()

    def stop(self) -> Iterator[str]:
        if self._is_managed and (present := self._present()):
            was_running = _is_service_running()
            systemd.systemctl("stop", *present)
            with contextlib.suppress(Failure):  # unless one had failed, there is nothing to reset
                systemd.systemctl("reset-failed", *present)
            if was_running:
                yield f"Stopped {SERVICE}."
        if not self._layout.staged:
            take_down(self._layout.state)
            asyncio.run(flush_caches())
            yield "Put the network back as it was."

    def forget(self) -> None:
        if self._is_managed:
            systemd.systemctl("daemon-reload")
            list(_reload_network_manager())  # our links are gone, so a failure does no harm

    def after_package_install(self) -> Iterator[str]:
        """Restarts a running service, and starts one that the package's removal stopped."""
        if self._is_enabled():
            self._enable_unit(PACKAGE_UNIT_FOLDER)
        yield from self._remove_units_of_copy()
        removed = self._layout.state / _REMOVED
        was_removed = removed.exists()
        removed.unlink(missing_ok=True)
        if self._is_managed:
            systemd.systemctl("daemon-reload")
            if _is_service_running() or (was_removed and self._is_enabled()):
                yield from _reload_network_manager()
                earlier = _service_property("InvocationID")
                # It asks policy-rc.d first. The unit's own time-outs are the only ones.
                if subprocess.run(["deb-systemd-invoke", "restart", SERVICE]).returncode:
                    raise Failure(f"{SERVICE} did not start. {_AFTER_A_FAILED_START}")
                if _service_property("InvocationID") == earlier:
                    yield f"{SERVICE} was not restarted: run `sudo turnout service install`."
                    return  # the daemon may still be running from the copy
                yield f"{'Started' if was_removed else 'Restarted'} {SERVICE}."
        yield from self._remove_copy()

    def before_package_removal(self) -> Iterator[str]:
        """Does not ask policy-rc.d: without the package, nothing could open the kill switch."""
        if self._is_enabled():
            with contextlib.suppress(OSError):  # a full disk must not keep the package
                self._layout.state.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self._layout.state / _REMOVED).touch()
        if not self._layout.staged and state_dir() != self._layout.state:
            take_down(state_dir())  # a `sudo turnout run` keeps its state in a home
        yield from self.stop()

    def _present(self) -> list[str]:
        folders = self.folder, self._layout.at(PACKAGE_UNIT_FOLDER)
        return [name for name in self._units if any(os.path.lexists(f / name) for f in folders)]

    def _is_enabled(self) -> bool:
        return self._layout.at(ENABLING_LINK).is_symlink()

    def _enable_unit(self, folder: Path) -> None:
        """Replaces the link in one step, so that a power cut cannot leave the service disabled."""
        link = self._layout.at(ENABLING_LINK)
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_name(f".{link.name}.new")
        draft.unlink(missing_ok=True)
        draft.symlink_to(folder / SERVICE)
        draft.replace(link)

    def _write_units_of_copy(self) -> Iterator[str]:
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, text in self._units.items():
            write_atomically(self.folder / name, text.encode(), 0o644)
        self._enable_unit(UNIT_FOLDER)
        yield f"Wrote {' and '.join(self._units)} to {self.folder}, and enabled them."
        yield _add_launcher(self._layout)
        snippet = self._layout.at(NETWORK_MANAGER_FILE)
        if snippet.parent.parent.is_dir():
            snippet.parent.mkdir(exist_ok=True)
            write_atomically(snippet, systemd.NETWORK_MANAGER_CONFIG.encode(), 0o644)
            yield f"Wrote {snippet}, so that NetworkManager leaves Turnout's links alone."

    def _remove_units_of_copy(self) -> Iterator[str]:
        """Removes what would hide the package's files. Drop-ins, masks and users' units stay."""
        layout = self._layout
        hiding = [self.folder / name for name in self._units if _names_copy(self.folder / name)]
        if hiding:
            hiding += [*_launcher_files(layout), layout.at(NETWORK_MANAGER_FILE)]
        if program_copy.is_our_link(link := layout.at(COMMAND_LINK)):
            hiding.append(link)
        for path in filter(os.path.lexists, hiding):
            path.unlink()
            yield f"Removed {path}, which the package replaces."

    def _remove_copy(self) -> Iterator[str]:
        copy = self._layout.at(PROGRAM_FOLDER)
        if not program_copy.is_our_copy(copy):
            return
        drop_ins = (path for name in self._units for path in self.folder.glob(f"{name}.d/*.conf"))
        if drop_in := next(filter(_names_copy, drop_ins), None):
            yield (
                f"Kept the earlier version in {copy}, since {drop_in} names it. Change that file, "
                "and run `sudo turnout service install`."
            )
            return
        shutil.rmtree(copy)
        yield f"Removed {copy}, which the package replaces."


def _names_copy(unit: Path) -> bool:
    """Whether a line other than a comment names the copy. `systemctl edit` quotes the unit."""
    lines = unit.read_text(errors="replace").splitlines() if unit.is_file() else []
    return any(f"{PROGRAM_FOLDER}/" in line for line in lines if line.lstrip()[:1] not in "#;")


def _service_property(name: str) -> str:
    return systemd.systemctl("show", "-P", name, SERVICE)


def _is_service_running() -> bool:
    """One that is starting, or waits to start again after a crash, counts."""
    return _service_property("ActiveState") not in ("inactive", "failed")


def _reload_network_manager() -> Iterator[str]:
    """The service works without it, so a failure is only reported."""
    if shutil.which("nmcli") and (
        systemd.systemctl("show", "-P", "ActiveState", "NetworkManager.service") == "active"
    ):
        try:
            commands.output_of("nmcli", "general", "reload", "conf", seconds=NMCLI_SECONDS)
        except Failure as error:
            yield f"NetworkManager may take over Turnout's links until it restarts: {error}"
