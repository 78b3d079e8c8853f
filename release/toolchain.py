"""The compiler and Python for one Debian release and architecture.

For this machine's own they are the installed ones. For any other they are in a chroot of that
release and this machine's architecture, with a cross-compiler if need be. Nothing is emulated.
"""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from release.compiling import ROOT, Command, run

PYTHON = "/usr/bin/python3"
CPUS = {"amd64": "x86_64", "arm64": "aarch64"}

# $1 is the chroot, and $2 the folder that it shares. The mounts end with the namespace.
_ENTER = """
mkdir -p "$1$2" && mount --bind "$2" "$1$2" && mount --rbind /dev "$1/dev" || exit
root=$1; shift 2; exec chroot "$root" "$@"
"""


@dataclass(frozen=True, slots=True)
class Toolchain:
    prefix: Command  # runs the command that follows it among these tools
    python: Command  # runs here, and builds extensions for the target
    python_version: str


def own_suite() -> str:
    return platform.freedesktop_os_release().get("VERSION_CODENAME", "")


def own_architecture() -> str:
    return run("dpkg", "--print-architecture")


def prepare(suite: str, architecture: str, work: Path) -> Toolchain:
    """The toolchain sees `work`, and may see nothing else of this machine's."""
    prefix: list[str | Path] = []
    if (suite, architecture) != (own_suite(), own_architecture()):
        if os.geteuid() != 0:
            sys.exit("building for another release or architecture needs root, for its chroot")
        root = work.with_name(f"{work.name}.chroot")
        if not root.exists():
            _bootstrap(root, suite, architecture)
        prefix += ["unshare", "--mount", "--net", "sh", "-c", _ENTER, "sh", root, work]
    # Another Python or compiler on PATH must not take the place of Debian's.
    prefix += ["env", "PATH=/usr/bin:/bin", "LC_ALL=C.UTF-8", f"DEB_HOST_ARCH={architecture}"]
    cross = []
    if architecture != own_architecture():
        cross = [
            f"_PYTHON_HOST_PLATFORM=linux-{CPUS[architecture]}",
            f"_PYTHON_SYSCONFIGDATA_NAME=_sysconfigdata__{CPUS[architecture]}-linux-gnu",
        ]
    version = run(*prefix, PYTHON, "-Ic", "import sysconfig; print(sysconfig.get_python_version())")
    return Toolchain(prefix, [*prefix, *cross, PYTHON], version)


def _bootstrap(root: Path, suite: str, architecture: str) -> None:
    print(f"Making a chroot of {suite} in {root}.", flush=True)
    architectures, compiler = [own_architecture()], "gcc"
    if architecture not in architectures:
        architectures.append(architecture)
        compiler = f"gcc-{CPUS[architecture].replace('_', '-')}-linux-gnu"
    libraries = [f"{name}:{architecture}" for name in ("libpython3-dev", "libc6-dev", "libstdc++6")]
    draft = root.with_name(f"{root.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    run(
        *("unshare", "--mount", "mmdebstrap", "--variant=apt"),
        f"--architectures={','.join(architectures)}",
        f"--include={','.join(['python3', 'dpkg-dev', compiler, *libraries])}",
        *(suite, draft),
        *run(ROOT / ".ci/debian-sources", suite).splitlines(),
    )
    draft.rename(root)
