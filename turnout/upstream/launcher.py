"""Becomes a child that dies with the daemon.

    python -I -S launcher.py PARENT_PID program PATH ARGUMENT...
    python -I -S launcher.py PARENT_PID bindings FOLDER      (Xray, with its config on stdin)

It is a program of its own because a threaded daemon cannot safely run Python between fork and
exec. It imports nothing from Turnout.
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


def main(parent: str, kind: str, path: str, *arguments: str) -> None:
    die_with(int(parent))
    if kind == "program":
        os.execv(path, [path, *arguments])
    sys.path.append(path)
    import xray

    xray.startFromJSON(sys.stdin.read())


if __name__ == "__main__":
    main(*sys.argv[1:])
