"""Every call that the gateway makes into macOS, apart from ordinary sockets and pf."""

import contextlib
import fcntl
import os
import socket
import subprocess
from pathlib import Path
from typing import BinaryIO

from turnout.core.errors import Failure
from turnout.core.text import printable

COMMAND_TIMEOUT = 20.0
# At the MTU, these fit the utun's 512 KiB buffer. Later ones wait, where an overflow would be lost.
MAX_PENDING_PACKETS = 48

_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_PF_ROUTE, _PF_SYSTEM, _SYSPROTO_CONTROL = 17, 32, 2  # sys/socket.h, sys/sys_domain.h
_UTUN_CONTROL = "com.apple.net.utun_control"  # net/if_utun.h, as are the options
_UTUN_OPT_IFNAME, _UTUN_OPT_MAX_PENDING_PACKETS = 2, 16
_IFNAMSIZ = 16


class Mac:
    lock_path = Path("/var/run/turnout-gateway.lock")

    def run(self, *command: str) -> str:
        """Blocks, and returns the output of one of the system's own programs."""
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=COMMAND_TIMEOUT,
                env={"PATH": _PATH, "LC_ALL": "C"},
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Failure(f"cannot run {command[0]}: {printable(str(error))}") from None
        if done.returncode:
            said = os.fsdecode(done.stderr or done.stdout).strip()
            raise Failure(printable(f"`{' '.join(command)}` failed: {said}"))
        return os.fsdecode(done.stdout)

    def claim(self) -> BinaryIO:
        """The lock against a second instance, which a utun's name cannot be."""
        if os.geteuid() != 0:
            raise Failure("the gateway and the kill switch need root on macOS. Run it with sudo")
        with contextlib.ExitStack() as on_failure:
            try:
                descriptor = os.open(self.lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                lock = on_failure.enter_context(open(descriptor, "rb"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Failure("another Turnout already runs the gateway here") from None
            except OSError as error:
                raise Failure(f"cannot lock {self.lock_path}: {error.strerror}") from None
            on_failure.pop_all()
        return lock

    def open_utun(self) -> tuple[socket.socket, str]:
        """The first free utun and its name. It and its routes vanish when the socket closes."""
        with contextlib.ExitStack() as on_failure:
            try:
                device = socket.socket(_PF_SYSTEM, socket.SOCK_DGRAM, _SYSPROTO_CONTROL)
                on_failure.enter_context(device)
                device.connect(_UTUN_CONTROL)
                name = device.getsockopt(_SYSPROTO_CONTROL, _UTUN_OPT_IFNAME, _IFNAMSIZ)
                # By default one packet may wait.
                device.setsockopt(
                    _SYSPROTO_CONTROL, _UTUN_OPT_MAX_PENDING_PACKETS, MAX_PENDING_PACKETS
                )
            except OSError as error:
                raise Failure(f"cannot create a utun: {error}") from None
            on_failure.pop_all()
        return device, name.partition(b"\0")[0].decode()

    def open_routing_socket(self) -> socket.socket:
        try:
            return socket.socket(_PF_ROUTE, socket.SOCK_RAW, 0)
        except OSError as error:
            raise Failure(f"cannot watch the routes: {error.strerror}") from None
