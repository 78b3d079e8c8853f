"""Makes a copy of the tree whose extensions are built with sanitizers and coverage."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

FLAGS = (
    "-shared",
    "-fPIC",
    "-O1",
    "-gline-tables-only",
    "-fno-omit-frame-pointer",
    "-fsanitize=address,undefined,fuzzer-no-link",
    "-fno-sanitize-recover=all",
    "-DCYTHON_VECTORCALL_TPNEW=0",  # that code adds 0 to NULL, which is harmless but stops UBSan
    "-w",
)

_INCLUDE = f"-I{sysconfig.get_path('include')}"


def snapshot(root: Path, copy: Path, built: Path, jobs: int) -> None:
    """`built` keeps extensions between runs. The ones in `root` are neither used nor touched."""
    ignored = shutil.ignore_patterns("*.so", "*.c", "__pycache__")
    for package in ("turnout", "fuzz"):
        shutil.copytree(root / package, copy / package, ignore=ignored)
    (copy / "tests").mkdir()
    for seeds in ("hellos.py", "first_bytes.py"):
        shutil.copy(root / "tests" / seeds, copy / "tests")
    built.mkdir(parents=True, exist_ok=True)
    sources = sorted((copy / "turnout/ext").glob("*.pyx"))
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda source: _build(source, copy, built), sources))


def _digest(source: Path) -> str:
    """Of the source, and of each declaration file that it reaches."""
    inputs = [source, source.with_suffix(".pxd")]
    texts = [repr(FLAGS), sys.version]
    for path in inputs:
        texts.append(path.read_text() if path.exists() else "")
        names = re.findall(r"turnout\.ext\.(\w+) cimport", texts[-1])
        inputs += sorted({path.with_name(f"{name}.pxd") for name in names} - set(inputs))
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]


def _build(source: Path, copy: Path, built: Path) -> None:
    kept = built / f"{source.stem}-{_digest(source)}.so"
    library = source.with_suffix(EXTENSION_SUFFIXES[0])
    if kept.exists():
        shutil.copy(kept, library)
        return
    print(f"building {source.name}", flush=True)
    relative = source.relative_to(copy)
    subprocess.run([sys.executable, "-m", "cython", relative], cwd=copy, check=True)
    command = ["clang", *FLAGS, _INCLUDE, relative.with_suffix(".c"), "-o", library]
    subprocess.run(command, cwd=copy, check=True)
    os.replace(shutil.copy(library, kept.with_suffix(f".{os.getpid()}")), kept)
