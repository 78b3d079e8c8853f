"""A copy of this Python, with every library that it loads, for a Mac where others can change it.

python.org's Python can be written by the group `admin`, and Homebrew's belongs to a user.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from turnout.core.errors import Failure
from turnout.service import commands, launchd

TOOL_SECONDS = 300
_SYSTEM_LIBRARIES = ("/usr/lib/", "/System/Library/")
# Homebrew's sitecustomize adds its own folders to the path. Tk would bring whole frameworks.
_LEFT_OUT = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.*", "*.opt-?.pyc", "config-*"),
    *("test", "idlelib", "ensurepip", "tkinter", "_tkinter.*"),
)
_LOAD_COMMAND = re.compile(r"cmd (LC_\w+)\n\s*cmdsize \d+\n\s*(?:name|path) (.+) \(offset \d+\)")


def copy_python(interpreter: Path, folder: Path, packages: Path) -> Path:
    """Fills `folder`, makes it and `packages` load nothing from outside, and returns its Python."""
    library = Path(os.__file__).resolve().parent
    # A framework's bin/python is a stub that runs this one.
    in_framework = library.parent.parent / "Resources/Python.app/Contents/MacOS/Python"
    origin = in_framework if in_framework.is_file() else interpreter
    python = folder / "bin/python{}.{}".format(*sys.version_info)
    python.parent.mkdir(parents=True)
    shutil.copyfile(origin, python)
    python.chmod(0o755)
    copied = folder / "lib" / library.name
    shutil.copytree(library, copied, ignore=_LEFT_OUT, copy_function=_copy_with_time)
    # For the commands too, which root may run outside the job.
    (copied / "sitecustomize.py").write_text(
        f"import os\n\nfor each in {launchd.OPENSSL_VARIABLES!r}.items():\n"
        "    os.environ.setdefault(*each)\n"
    )
    linker = Relinker(folder / "lib", origin.parent, packages)
    linker.relink(python, origin)
    for module in list(copied.rglob("*.so")):
        linker.relink(module, library / module.relative_to(copied))
    for module in (*packages.rglob("*.so"), *packages.rglob("*.dylib")):
        linker.relink(module, module)
    return python


class Relinker:
    """Copies the libraries that a Mach-O file names into one folder, and points it at those."""

    def __init__(self, folder: Path, executable_folder: Path, packages: Path) -> None:
        self._folder, self._executable_folder = folder, executable_folder
        self._packages = packages.resolve()
        self._copies: dict[Path, str] = {}

    def relink(self, file: Path, origin: Path) -> None:
        """`file` is a copy of `origin`, from where its relative names are meant."""
        listed = dict.fromkeys(_LOAD_COMMAND.findall(_tool("otool", "-arch", "all", "-l", file)))
        rpaths = [path for kind, path in listed if kind == "LC_RPATH"]
        changes = [word for path in rpaths if path[0] != "@" for word in ("-delete_rpath", path)]
        for kind, name in listed:
            if not kind.endswith("DYLIB") or kind == "LC_ID_DYLIB":
                continue
            if name.startswith(_SYSTEM_LIBRARIES):
                continue
            found = self._find(name, origin, rpaths)
            if name[0] != "@" or not found.is_relative_to(self._packages):  # else a wheel's own
                changes += ["-change", name, f"@executable_path/../lib/{self._copy(found)}"]
        if changes:
            _tool("install_name_tool", *changes, file)
            _tool("codesign", "--force", "--sign", "-", file)  # Apple silicon runs nothing unsigned

    def _find(self, name: str, origin: Path, rpaths: list[str]) -> Path:
        is_searched = name.startswith("@rpath/")
        for place in [name.replace("@rpath", path) for path in rpaths] if is_searched else [name]:
            place = place.replace("@loader_path", str(origin.parent))
            path = Path(place.replace("@executable_path", str(self._executable_folder)))
            if path.is_absolute() and path.is_file():
                return path.resolve()
        raise Failure(f"cannot copy this Python: {origin} needs {name}, which is missing")

    def _copy(self, library: Path) -> str:
        if library not in self._copies:
            # Short, since the new name must fit where the old one stood.
            name = self._copies[library] = f"{len(self._copies)}.dylib"
            shutil.copyfile(library, self._folder / name)
            self.relink(self._folder / name, library)
        return self._copies[library]


def _copy_with_time(source: str, target: str) -> None:
    """Bytecode is checked against the time. The source's permissions must not come along."""
    shutil.copyfile(source, target)
    os.utime(target, ns=(os.stat(source).st_mtime_ns,) * 2)


def _tool(name: str, *arguments: str | Path) -> str:
    try:
        return commands.output_of(f"/usr/bin/{name}", *map(str, arguments), seconds=TOOL_SECONDS)
    except Failure as error:
        raise Failure(
            f"{error}\nCopying this Python needs Apple's tools: `xcode-select --install`"
        ) from None
