"""The programs that run now, from /proc."""

import os

from turnout.apps.discovery.command import Context, target_of
from turnout.apps.discovery.launchers import WINE, base_name, is_launcher
from turnout.apps.discovery.signs import NONE
from turnout.apps.model import Signs
from turnout.apps.process_linux import DELETED, pids, read_text, scopes_of, variables_of

_NAMELESS = ("/dev/fd/", "/dev/stdin", "/proc/", "/memfd:")


def running() -> list[Signs]:
    found = (_signs(f"/proc/{pid}") for pid in pids())
    return list(dict.fromkeys(signs for signs in found if signs != NONE))


def _signs(process: str) -> Signs:
    if not (line := read_text(f"{process}/cmdline")):
        return NONE  # a kernel thread, or a process that has ended
    environment, (flatpak, snap) = variables_of(process), scopes_of(process)
    program = _program(process, line.split("\0"))
    if environment.get("APPIMAGE") and program.startswith(environment.get("APPDIR") or "\0"):
        program = environment["APPIMAGE"]
    is_path = program.startswith("/")
    return Signs(
        paths=(program,) if is_path and not flatpak else (),  # a sandbox's paths are its own
        names=(program,) if program and not is_path else (),
        flatpak=flatpak,
        snap=snap,
        steam=environment.get("SteamAppId"),
    )


def _program(process: str, argv: list[str]) -> str:
    """A path, a bare name, or nothing if only a launcher shows."""
    # Another user's process shows only what it calls itself.
    program = _link(f"{process}/exe") or argv[0].partition(" ")[0].strip("-:")
    if WINE.fullmatch(base_name(program)) and argv[0].lower().endswith(".exe"):
        program = base_name(argv[0])
    elif is_launcher(program):
        target = target_of([program, *filter(None, argv[1:])], Context())
        if target is None or target.kind not in ("script", "module"):
            return ""
        program = target.value
        if target.kind == "script":
            program = os.path.normpath(os.path.join(_link(f"{process}/cwd"), program))
    if is_launcher(program) or program.startswith(_NAMELESS):
        return ""
    return program if program.startswith("/") else base_name(program)


def _link(path: str) -> str:
    try:
        return os.readlink(path).removesuffix(DELETED)
    except OSError:
        return ""
