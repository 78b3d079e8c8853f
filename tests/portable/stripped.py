"""Runs Turnout on Linux without what Windows lacks: `python stripped.py KIND ARGUMENT...`.

With the kind `linux`, uvloop, pyroute2, pytricia, Unix sockets and Linux extensions are gone. With
`win32` the rest goes too, Turnout's own modules see that platform, and
Windows' API is stood in for.
The argument `imports` imports every module that is not named for another system.
"""

import asyncio
import builtins
import ctypes
import fcntl
import getpass
import importlib
import os
import select
import selectors
import signal
import socket
import sys
import types
from pathlib import Path

import psutil  # noqa: F401 (its Linux half needs what is removed below)

PACKAGE = Path(__file__).parents[2] / "turnout"
OTHER_SYSTEMS = ("linux", "darwin", "posix")


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def remove(module, names):
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)


def block(*names):
    sys.modules.update(dict.fromkeys(names))


def stand_in(name, **members):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(members)


def refuse(error):
    def call(*_):
        raise error

    return call


def socket_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def try_lock(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


class Absent:
    """As a class's member, it hides the inherited one."""

    def __get__(self, instance, owner):
        raise AttributeError


class SucceedingLibrary:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return lambda *_: 1


class WindowsSys:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


class NoLinuxModules:
    @staticmethod
    def find_spec(name, *_):
        if name.startswith("turnout.") and name.endswith(("linux", "posix")):
            raise ModuleNotFoundError(name)


def import_as_windows(name, scope=None, *rest, real=builtins.__import__, **named):
    if name == "sys" and (scope or {}).get("__name__", "").startswith("turnout"):
        return WindowsSys()
    return real(name, scope, *rest, **named)


def select_as_windows(*groups, real=select.select):
    if any(len(group) > 512 for group in groups[:3]):
        raise ValueError("too many file descriptors in select()")
    for descriptor in (*groups[0], *groups[1]):
        assert os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:")
    return real(*groups)


def strip_linux():
    block("uvloop", "pyroute2", "pytricia", *map(module_name, PACKAGE.rglob("*_linux.pyx")))
    remove(socket, "AF_UNIX")
    remove(asyncio, "open_unix_connection start_unix_server")
    socket.socketpair = socket_pair


def become_windows():
    os.environ["USER"] = getpass.getuser()
    block("fcntl", "pwd", "grp", "resource", "termios")
    sys.meta_path.insert(0, NoLinuxModules)
    builtins.__import__ = import_as_windows
    remove(socket, "AF_NETLINK SO_MARK SO_PEERCRED MSG_DONTWAIT IPV6_RECVPKTINFO")
    remove(signal, "SIGHUP SIGUSR1 SIGCONT SIGPIPE SIGXFSZ")
    remove(os, "geteuid chown fchmod killpg nice O_NOFOLLOW")
    socket.socket.sendmsg = socket.socket.recvmsg = Absent()
    asyncio.SelectorEventLoop.add_signal_handler = refuse(NotImplementedError)
    remove(selectors, "PollSelector EpollSelector")
    selectors.DefaultSelector = selectors.SelectSelector
    select.select = select_as_windows

    ctypes.WinDLL = SucceedingLibrary
    stand_in("turnout.storage.lock_windows", try_lock=try_lock)
    stand_in("winreg", HKEY_LOCAL_MACHINE=1, HKEY_USERS=2, OpenKey=refuse(FileNotFoundError))
    adapters = types.SimpleNamespace(
        nameservers=os.environ.get("ADAPTER_DNS", "").split(), domain=None, search=[]
    )
    stand_in("dns.win32util", get_dns_info=lambda: adapters)


def import_everything():
    for path in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyx")]):
        name = module_name(path)
        if (
            not name.endswith((*OTHER_SYSTEMS, "__main__"))
            and path.parent.name not in OTHER_SYSTEMS
        ):
            print(importlib.import_module(name.removesuffix(".__init__")).__name__)


if __name__ == "__main__":
    sys.path[0] = str(PACKAGE.parent)
    strip_linux()
    if sys.argv.pop(1) == "win32":
        become_windows()
    if sys.argv[1] == "imports":
        import_everything()
    else:
        importlib.import_module("turnout.ui.cli.main").main()
