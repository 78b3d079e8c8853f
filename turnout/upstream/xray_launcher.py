"""Becomes Xray: `python -I -S xray_launcher.py PARENT_PID binary|bindings PATH`, config on stdin.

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
            sys.exit("cannot tie Xray's life to the daemon's")
    if os.getppid() != parent:
        sys.exit("the daemon is already gone")


def main(parent: str, kind: str, path: str) -> None:
    die_with(int(parent))
    if kind == "binary":
        os.execv(path, [path, "run", "-config", "stdin:", "-format", "json"])
    sys.path.append(path)
    import xray

    xray.startFromJSON(sys.stdin.read())


if __name__ == "__main__":
    main(*sys.argv[1:])
