"""Users, their homes and their commands on Unix systems."""

import os
import pwd
from collections.abc import Iterable

MAX_USERS = 64

_PERSONAL = (
    ".local/bin",
    "bin",
    ".cargo/bin",
    "go/bin",
    ".nix-profile/bin",
    ".local/share/flatpak/exports/bin",
)
_STANDARD = (
    "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin:/usr/games:/usr/local/games"
    ":/snap/bin:/var/lib/flatpak/exports/bin:/run/current-system/sw/bin:/opt/homebrew/bin"
)


def others(uids: Iterable[int], logged_in: Iterable[int]) -> list[int]:
    chosen = list(uids)
    if os.geteuid() == 0:
        sudo = os.environ.get("SUDO_UID", "")
        chosen += [int(sudo)] if sudo.isdecimal() else []
        chosen += logged_in
    known = [uid for uid in dict.fromkeys(chosen) if uid != os.geteuid() and home_of(uid)]
    return sorted(known[:MAX_USERS])


def home_of(uid: int | None) -> str:
    """Empty for an unknown user. None stands for this process's own."""
    if uid is None:
        return os.path.expanduser("~")
    try:
        return pwd.getpwuid(uid).pw_dir
    except (KeyError, OverflowError):
        return ""


def search_path(uid: int | None) -> list[str]:
    """A service's PATH is short, so the usual folders are always added."""
    personal = [f"{home_of(uid)}/{folder}" for folder in _PERSONAL]
    inherited = os.environ.get("PATH", "").split(":")
    folders = [*inherited, *personal] if uid is None else [*personal, *inherited]
    return absolute([*folders, *_STANDARD.split(":")])


def program_folders(users: list[int]) -> list[str]:
    return absolute(folder for uid in (None, *users) for folder in search_path(uid))


def absolute(folders: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.normpath(each) for each in folders if os.path.isabs(each)))
