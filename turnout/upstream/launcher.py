"""Becomes a child that dies with the daemon, and on Linux has only the rights of its role.

    python -I -S launcher.py PARENT_PID program PATH ARGUMENT...
    python -I -S launcher.py PARENT_PID bindings FOLDER      (Xray, with its config on stdin)

$TURNOUT_ROLE is a `programs.Role`. It is a program of its own because a threaded daemon cannot
safely run Python between fork and exec. Of Turnout it imports only `privileges`.
"""

import os
import sys

PR_SET_PDEATHSIG = 1
SIGKILL = 9


def die_with(parent: int) -> None:
    if sys.platform == "linux":
        import ctypes

        if ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(SIGKILL)):
            sys.exit("cannot tie the child's life to the daemon's")
    # On Windows the daemon's job ends us, and a virtual environment's stub may be our parent.
    if sys.platform != "win32" and os.getppid() != parent:
        sys.exit("the daemon is already gone")


def take_role(role: str, kind: str, path: str) -> str:
    """Returns the name by which `path` can still be reached."""
    if sys.platform != "linux":
        return path
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    from turnout.privileges import child_linux as child
    from turnout.privileges.capabilities_linux import NONE, Cap

    sys.path.pop()
    needed, device = child.marking() if role == "marking" else NONE, None
    if role.startswith("link"):
        needed, device = Cap.NET_ADMIN | child.to_read(["/var/run/wireguard"]), "/dev/net/tun"
        needed |= Cap.NET_BIND_SERVICE if role == "link-low-port" else NONE
    else:
        roots = ":".join(os.environ.get(name, "") for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"))
        needed |= child.to_read(map(os.path.realpath, filter(None, roots.split(":"))))
    if kind == "program":
        child.confine_program(path, needed, device)
        return path
    # Loading the bindings starts threads, so it comes after, by way of a descriptor.
    path = f"/proc/self/fd/{os.open(path, os.O_PATH)}"
    files = [f"{path}/xray/{name}" for name in os.listdir(f"{path}/xray") if "." in name]
    child.confine(needed | child.to_read([path, *files]))
    return path


def main(parent: str, kind: str, path: str, *arguments: str) -> None:
    # Never remove a variable: Go finds the page size just past the end of the original list.
    if role := os.environ.get("TURNOUT_ROLE"):
        path = take_role(role, kind, path)
    die_with(int(parent))  # a change of user would undo it
    if kind == "program":
        os.execv(path, [path, *arguments])
    sys.path.append(path)
    import xray

    xray.startFromJSON(sys.stdin.read())


if __name__ == "__main__":
    main(*sys.argv[1:])
