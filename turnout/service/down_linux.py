"""What `turnout down` finds and undoes on Linux."""

import contextlib
import os
import socket
from pathlib import Path

from turnout.firewall.privileges_linux import missing_capabilities, require_privileges
from turnout.firewall.sysctl_linux import open_journal
from turnout.service.layout import SERVICE
from turnout.service.systemd import systemctl
from turnout.tun.device_linux import NAME
from turnout.tun.restore_linux import restore
from turnout.upstream.wireguard.routes_linux import remove_leftovers


def gateway_pid() -> int | None:
    """The process in this network namespace that holds the TUN."""
    try:
        socket.if_nametoindex(NAME)
    except OSError:
        return None
    here = os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/net") == here and _holds_tun(process):
                return int(process.name)
    return None


def stop_service(pid: int | None) -> bool:
    """Signalled directly, the service's daemon would only be started again."""
    try:
        groups = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    except OSError:
        return False
    if not (unit := next((group for group in groups if group.endswith(f"/{SERVICE}")), None)):
        return False
    if f"/user@{os.geteuid()}.service/" in unit:
        systemctl("--user", "stop", SERVICE)
        return True
    if "/user@" in unit:  # another user's own service, which stays down after a clean stop
        return False
    require_privileges("stopping the service")
    systemctl("stop", SERVICE)
    return True


def undo(state: Path) -> bool:
    """False if this user could not have changed anything, nor can look."""
    journal = open_journal(state)
    if missing_capabilities() and not journal.exists:
        return False
    require_privileges("putting the network back")
    remove_leftovers()
    restore(journal)
    return True


def _holds_tun(process: Path) -> bool:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            is_tun = os.readlink(descriptor) == "/dev/net/tun"
            if is_tun and f"iff:\t{NAME}\n" in (process / "fdinfo" / descriptor.name).read_text():
                return True
    return False
