"""Reads one process from /proc."""

import ntpath
import os
import re
from contextlib import suppress

from turnout.apps.process_model import Program, Status, script_in, shorten, windows_program_in
from turnout.core.conditions import is_windows_path
from turnout.core.errors import is_shortage

MAX_FILE_BYTES = 128 * 1024
MAX_ARGUMENTS = 256
MAX_PATH_LENGTH = 4096
DELETED = " (deleted)"

_FLATPAK_SCOPE = re.compile(r"/(?:app-)?flatpak-([^/\n]+)-[0-9]+\.scope")
_FLATPAK_INFO = re.compile(r"^\[Application\]\n(?:[^\[\n].*\n|\n)*?name ?= ?(\S+)", re.M)
_SNAP_SCOPE = re.compile(r"/snap\.([a-z0-9_-]+)(?:\.|$)", re.M)
_SNAP_PATH = re.compile(r"(?:/var/lib/snapd)?/snap/([a-z0-9_-]+)/(?:x?[0-9]+|current)/")
_VARIABLE = re.compile(
    r"\0(APPIMAGE|APPDIR|WINEPREFIX|HOME|SteamAppId|SteamGameId|STEAM_COMPAT_APP_ID)=([^\0]*)"
)
_STEAM_VARIABLES = ("SteamAppId", "SteamGameId", "STEAM_COMPAT_APP_ID")


def read_text(path: str) -> str:
    """Empty if it cannot be read."""
    try:
        return _read(path)
    except OSError:
        return ""


def _read(path: str) -> str:
    """Empty if it is absent or hidden. A sandbox may have put a pipe or a link in its place."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
        try:
            return os.fsdecode(os.read(descriptor, MAX_FILE_BYTES))
        finally:
            os.close(descriptor)
    except OSError as error:
        if is_shortage(error):
            raise
        return ""


def variables_of(folder: str) -> dict[str, str]:
    """Those in the environment at /proc/PID that tell which application it is."""
    return dict(_VARIABLE.findall("\0" + _read(f"{folder}/environ")))


def scopes_of(folder: str) -> tuple[str | None, str | None]:
    """The Flatpak and the Snap in whose control group the process at /proc/PID is."""
    groups = _read(f"{folder}/cgroup").replace("\\x2d", "-")
    flatpak, snap = _FLATPAK_SCOPE.search(groups), _SNAP_SCOPE.search(groups)
    return flatpak[1] if flatpak else None, snap[1] if snap else None


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def status(pid: int) -> Status | None:
    head, _, tail = read_text(f"/proc/{pid}/stat").rpartition(") ")
    fields = tail.split(" ", 26)
    # A process whose first thread has ended shows as a zombie while the others run.
    if len(fields) < 27 or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    layout = (head.partition("(")[2], *fields[23:26])
    return Status(int(fields[1]), int(fields[2]), int(fields[3]), int(fields[19]), layout)


def program(pid: int) -> Program | None:
    """None if the process is gone, hidden from us, in mid-exec, or cannot be read in full."""
    try:
        return _Reader(f"/proc/{pid}").read()
    except OSError:
        return None


def _same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


class _Reader:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._names: list[str] = []  # the most telling comes last
        self._paths: list[str] = []
        self._shown_path = ""
        self._shares_mounts = any(
            _same_file(f"{folder}/ns/mnt", f"/proc/{host}/ns/mnt") for host in ("self", "1")
        )

    def read(self) -> Program | None:
        folder = self._folder
        link = os.readlink(f"{folder}/exe")
        if not (command := _read(f"{folder}/cmdline")):
            return None
        arguments = [
            argument[:MAX_PATH_LENGTH]
            for argument in command.split("\0", MAX_ARGUMENTS)[:MAX_ARGUMENTS]
        ]
        executable = link.removesuffix(DELETED)
        name = os.path.basename(executable)
        short_name = _read(f"{folder}/comm").removesuffix("\n")
        variables = variables_of(folder)

        self._add(executable, replaced=link != executable)
        self._add_link(arguments[0], short_name)
        seen = [executable]
        if windows := windows_program_in(arguments, name):
            self._add_windows(windows, variables)
        elif script := script_in(arguments, name, short_name):
            self._add_written(script)
            seen.append(script)
        # What an AppImage starts inherits these variables without being part of it.
        mount = variables.get("APPDIR", "").rstrip("/")
        if (image := variables.get("APPIMAGE")) and any(
            "/.mount_" in path or (mount and path.startswith(f"{mount}/")) for path in seen
        ):
            self._add_written(image[:MAX_PATH_LENGTH])

        flatpak, snap = scopes_of(folder)
        declared = _FLATPAK_INFO.search(_read(f"{folder}/root/.flatpak-info"))
        mounted = _SNAP_PATH.match(executable)
        games = (variables.get(variable, "0") for variable in _STEAM_VARIABLES)
        return Program(
            name=self._names[-1],
            path=self._shown_path,
            executable=executable,
            names=frozenset(self._names),
            paths=frozenset(self._paths),
            flatpak=declared[1] if declared else flatpak,
            snap=snap or (mounted[1] if mounted else None),
            steam=next((game[:20] for game in games if game not in ("", "0")), None),
        )

    def _add(self, path: str, replaced: bool = False) -> None:
        self._names.append(os.path.basename(path))
        self._shown_path = path
        witness = os.path.dirname(path) if replaced else path
        # The service has private mounts of its own, so init's view counts as the host's too.
        if self._shares_mounts or any(
            _same_file(f"{self._folder}/root{witness}", host + witness)
            for host in ("", "/proc/1/root")
        ):
            self._paths.append(path)

    def _absolute(self, path: str) -> str:
        if not path.startswith("/"):
            path = os.path.join(os.readlink(f"{self._folder}/cwd"), path)
        return os.path.normpath(path)

    def _add_link(self, called: str, short_name: str) -> None:
        """The first argument is free text: it counts if the file or the kernel bears it out."""
        name = os.path.basename(called)
        if "/" in called:
            path = self._absolute(called)
            if path == self._shown_path:
                return
            if _same_file(f"{self._folder}/root{path}", f"{self._folder}/exe"):
                if not path.startswith("/proc/"):
                    self._add(path)
                return
            if shorten(self._names[0]) == short_name:
                return
        if name and shorten(name) == short_name:
            self._names.append(name)

    def _add_written(self, written: str) -> None:
        path = self._absolute(written)
        if not written.startswith("/") and not os.path.isfile(f"{self._folder}/root{path}"):
            self._names.append(os.path.basename(written))
            return
        # These lead to a descriptor of whoever resolves them.
        if not path.startswith(("/dev/", "/proc/")):
            with suppress(OSError):
                self._add(os.path.realpath(path))
        self._add(path, replaced=not os.path.exists(f"{self._folder}/root{path}"))

    def _add_windows(self, written: str, variables: dict[str, str]) -> None:
        if is_windows_path(written):
            self._paths.append(written)
            drive, rest = ntpath.splitdrive(written)
            rest = rest.replace("\\", "/")
            prefix = variables.get("WINEPREFIX") or f"{variables.get('HOME', '')}/.wine"
            mapped = f"{prefix}/dosdevices/{drive.lower()}"
            usual = {"c:": f"{prefix}/drive_c", "z:": ""}.get(drive.lower())
            if os.path.isdir(mapped):
                self._add_written(mapped + rest)
            elif usual is not None:
                self._add_written(usual + rest)
        else:
            self._add_written(written.replace("\\", "/"))
        self._names.append(ntpath.basename(written))
