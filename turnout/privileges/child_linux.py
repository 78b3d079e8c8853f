"""What a child does to itself before it reads any input, while it has only one thread."""

import os
import socket
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from turnout.privileges import capabilities_linux as capabilities
from turnout.privileges.capabilities_linux import NONE, PARENTING, Cap

assert sys.platform == "linux"

# Not `nobody`, whose other processes could signal ours. Debian and systemd assign it to no one.
CHILD_ID = 65530


def confine(needed: Cap, until_exec: Cap = NONE, stays_root: bool = False) -> None:
    """Leaves root if it can, and keeps only what it holds of `needed`."""
    held = capabilities.held()
    kept = needed & held
    capabilities.bound(kept)
    # Root that cannot pass on a right to read must stay the owner of what is to be read.
    loses_reading = needed & capabilities.reading() & ~held
    if can_leave_root() and not (stays_root or loses_reading):
        capabilities.keep_through_change_of_user()
        os.setgroups([])
        os.setresgid(CHILD_ID, CHILD_ID, CHILD_ID)
        os.setresuid(CHILD_ID, CHILD_ID, CHILD_ID)
    for_now = kept | until_exec & held if os.geteuid() else kept  # root's exec would keep them
    capabilities.assign(for_now, for_now, passed_on=kept)


def confine_program(path: str, needed: Cap, device: str | None = None) -> None:
    """Before the exec of `path`, which may lie in a private folder."""
    found = os.stat(path)
    only_for_root = found.st_uid == 0 and not found.st_mode & stat.S_IXOTH
    if device and not os.stat(device).st_mode & stat.S_IWOTH:
        only_for_root = True
    try:
        with open(path, "rb") as file:
            is_script = file.read(2) == b"#!"
    except PermissionError:
        is_script = False
    # There is no telling what a script's interpreter will open, and root gives up what `until_exec`
    # names before the exec.
    stays_root = only_for_root or (os.geteuid() == 0 and not can_leave_root())
    if is_script or (stays_root and _is_in_a_users_private_folder(path)):
        needed |= capabilities.reading()
    confine(needed, Cap.DAC_READ_SEARCH | Cap.DAC_OVERRIDE, only_for_root)


def can_leave_root() -> bool:
    if os.geteuid() or PARENTING not in capabilities.held():
        return False
    try:  # a user namespace may lack the id, or forbid a change of groups
        maps = [Path("/proc/self", name).read_text() for name in ("uid_map", "gid_map")]
        return all(map(_has_child_id, maps)) and "allow" in Path("/proc/self/setgroups").read_text()
    except FileNotFoundError:
        return True


def marking() -> Cap:
    """The least that SO_MARK takes: CAP_NET_RAW since Linux 5.17, and CAP_NET_ADMIN before."""
    held = capabilities.held()
    capabilities.assign(held, held & Cap.NET_RAW)
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)
        return Cap.NET_RAW
    except PermissionError:
        return Cap.NET_ADMIN
    finally:
        capabilities.assign(held, held)


def to_read(paths: Iterable[str]) -> Cap:
    """What the child's user would need in order to read all of these."""
    if not can_leave_root() or all(map(_is_public, paths)):
        return NONE
    return capabilities.reading()


def _is_public(path: str) -> bool:
    """Below a descriptor's alias, the folders above the descriptor do not count."""
    try:
        above = (each for each in Path(path).parents if not each.match("/proc/self/fd"))
        passable = all(each.stat().st_mode & stat.S_IXOTH for each in above)
        return passable and bool(os.stat(path).st_mode & stat.S_IROTH)
    except OSError:
        return True  # no right would help


def _is_in_a_users_private_folder(path: str) -> bool:
    folders = (each.stat() for way in (path, os.path.realpath(path)) for each in Path(way).parents)
    return any(each.st_uid and not each.st_mode & stat.S_IXOTH for each in folders)


def _has_child_id(table: str) -> bool:
    rows = (map(int, line.split()) for line in table.splitlines())
    return any(first <= CHILD_ID < first + size for first, _, size in rows)
