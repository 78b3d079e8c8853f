"""Builds the Debian package: a virtualenv for Debian's own Python, and the system's files.

Downloads and compiled extensions are kept under build/, so a second build takes seconds.
"""

import argparse
import email.utils
import fcntl
import gzip
import hashlib
import os
import re
import shutil
import time
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from release import compiling, manual, toolchain
from release.compiling import BUILD, DIST, ROOT, run
from release.toolchain import Toolchain
from turnout import __version__
from turnout.service import install_linux, program_copy, systemd
from turnout.service.layout import PACKAGE_FOLDER, PACKAGE_PROGRAM, PACKAGE_UNIT_FOLDER

TEMPLATES = Path(__file__).with_name("debian")
DOCS = "usr/share/doc/turnout"
COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/turnout",
    "zsh": "usr/share/zsh/vendor-completions/_turnout",
    "fish": "usr/share/fish/vendor_completions.d/turnout.fish",
}
_OLDEST_GLIBC = "2_36"  # Debian 12's
_LICENCE_FILE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default=toolchain.own_suite())
    parser.add_argument("--arch", default=toolchain.own_architecture())
    parser.add_argument("--revision", default="1")
    options = parser.parse_args()
    if not re.fullmatch(r"[a-z]+", options.suite):
        parser.error("SUITE must be a release's name, such as trixie")
    if options.arch not in toolchain.CPUS:
        parser.error(f"ARCH must be one of {', '.join(toolchain.CPUS)}")
    if not re.fullmatch(r"[A-Za-z0-9+.~]+", options.revision):
        parser.error("REVISION must be a Debian revision, such as 2")
    os.umask(0o022)
    work = BUILD / "deb" / f"{options.suite}-{options.arch}"
    work.mkdir(parents=True, exist_ok=True)
    with (work / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two builds at once would pack each other's files
        package = build(work, options.suite, options.arch, f"{__version__}-{options.revision}")
    print(f"Wrote {package}.")


def build(work: Path, suite: str, architecture: str, version: str) -> Path:
    tools = toolchain.prepare(suite, architecture, work)
    print(f"Compiling for {suite} on {architecture}, Python {tools.python_version}.", flush=True)
    wheel = compiling.build_wheel(work, tools.python, tools.python_version)
    pytricia = compiling.build_pytricia(work, tools.python)

    shutil.rmtree(work / "debian", ignore_errors=True)
    tree = work / "debian/turnout"  # where dpkg's tools expect it
    interpreter = Path(f"/usr/bin/python{tools.python_version}")
    packages = PACKAGE_FOLDER / "lib" / interpreter.name / "site-packages"
    staged = tree / packages.relative_to("/")
    shutil.copytree(_dependencies(work, tools, architecture, packages, pytricia), staged)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(staged)
    _write_bytecode(tools, staged / "turnout", packages / "turnout")

    moment = int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())
    changelog = _changelog(suite, version, moment)
    (work / "debian/changelog").write_bytes(changelog)
    for name, data in (*_system_files(interpreter), *_documents(staged, changelog, moment)):
        path = tree / str(name).lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    for path in tree.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    (tree / PACKAGE_PROGRAM.relative_to("/")).chmod(0o755)
    (programs := tree / PACKAGE_FOLDER.relative_to("/") / "bin").mkdir()
    (programs / "python").symlink_to(os.path.relpath(interpreter, PACKAGE_FOLDER / "bin"))
    _write_control(tools, work, tree)

    package = DIST / suite / f"turnout_{version}_{architecture}.deb"
    package.parent.mkdir(parents=True, exist_ok=True)
    # zstd, since xz takes minutes to pack it, and long to unpack it on a small machine.
    run("dpkg-deb", "--root-owner-group", "-Zzstd", "-z9", "--build", tree, work / "turnout.deb")
    shutil.move(work / "turnout.deb", package)
    return package


def _dependencies(
    work: Path, tools: Toolchain, architecture: str, packages: Path, compiled: Path
) -> Path:
    """A folder that holds them, with their bytecode."""
    folder, stamp = work / "dependencies", work / "dependencies.stamp"
    if not compiling.is_current(stamp):
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        platform = f"{toolchain.CPUS[architecture]}-manylinux_{_OLDEST_GLIBC}"
        compiling.pip_install(
            *(folder, tools.python_version, "--python-platform", platform),
            *("--find-links", compiled.parent),
            *("--requirement", ROOT / "pyproject.toml", "--extra", "xray", "--extra", "replay"),
        )
        (folder / ".lock").unlink(missing_ok=True)
        for unused in ("bin", "share"):  # their own commands and man pages
            shutil.rmtree(folder / unused, ignore_errors=True)
        _write_bytecode(tools, folder, packages)
        compiling.mark_current(stamp)
    return folder


def _write_bytecode(tools: Toolchain, folder: Path, installed_as: Path) -> None:
    """The sandbox cannot write it, and at installation it would take a small machine minutes."""
    run(
        *(*tools.prefix, toolchain.PYTHON, "-I", "-m", "compileall", "-q", "-d", installed_as),
        *("--invalidation-mode", "unchecked-hash", folder),  # packing may change a file's time
    )


def _system_files(interpreter: Path) -> Iterator[tuple[Path | str, bytes]]:
    texts: dict[Path | str, str] = {
        PACKAGE_PROGRAM: program_copy.launcher(PACKAGE_FOLDER),
        PACKAGE_FOLDER / "pyvenv.cfg": program_copy.virtualenv_config(interpreter),
        "usr/lib/NetworkManager/conf.d/turnout.conf": systemd.NETWORK_MANAGER_CONFIG,
        "usr/share/applications/turnout.desktop": install_linux.desktop_entry(
            PACKAGE_PROGRAM, "turnout"
        ),
        "usr/share/icons/hicolor/scalable/apps/turnout.svg": install_linux.ICON_SOURCE.read_text(),
        "usr/share/lintian/overrides/turnout": (TEMPLATES / "lintian-overrides").read_text(),
    }
    for name, text in systemd.units(PACKAGE_PROGRAM, interpreter).items():
        texts[PACKAGE_UNIT_FOLDER / name] = text
    for shell, name in COMPLETIONS.items():
        texts[name] = manual.completion_script(shell)
    return ((path, text.encode()) for path, text in texts.items())


def _documents(packages: Path, changelog: bytes, moment: int) -> Iterator[tuple[str, bytes]]:
    page = manual.man_page(time.strftime("%Y-%m-%d", time.gmtime(moment)))
    for name, data in {
        "usr/share/man/man1/turnout.1.gz": page.encode(),
        f"{DOCS}/changelog.Debian.gz": changelog,
        f"{DOCS}/changelog.gz": (ROOT / "CHANGELOG.md").read_bytes(),
    }.items():
        yield name, gzip.compress(data, mtime=0)
    yield f"{DOCS}/copyright", "\n\n".join(_licences(packages)).encode() + b"\n"
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.*")):
        yield f"{DOCS}/{path.relative_to(ROOT)}", path.read_bytes()


def _licences(packages: Path) -> Iterator[str]:
    """Turnout's licence, then that of each distribution in `packages`."""
    yield (ROOT / "LICENSE").read_text().strip()
    yield (TEMPLATES / "copyright").read_text().strip()
    for each in sorted(metadata.distributions(path=[str(packages)]), key=lambda d: d.name.lower()):
        if each.name == "turnout":
            continue
        files = [
            file
            for file in each.files or ()
            if _LICENCE_FILE.match(file.name) and not file.suffix.startswith(".py")
        ]
        fields = each.metadata.json
        stated = [str(fields[key]) for key in ("license_expression", "license") if key in fields]
        stated += [line for line in fields.get("classifier", ()) if line.startswith("License ::")]
        if not (texts := [file.read_text().strip() for file in files] or stated):
            raise SystemExit(f"{each.name} states no licence, so it cannot be bundled")
        yield f"{'=' * 79}\n{each.name} {each.version}"
        yield from texts


def _changelog(suite: str, version: str, moment: int) -> bytes:
    control = email.message_from_string((TEMPLATES / "control").read_text())
    return (
        f"turnout ({version}) {suite}; urgency=medium\n\n"
        f"  * Turnout {__version__}. changelog.gz has the changes and the upgrade steps.\n\n"
        f" -- {control['Maintainer']}  {email.utils.formatdate(moment).replace('-0000', '+0000')}\n"
    ).encode()


def _write_control(tools: Toolchain, work: Path, tree: Path) -> None:
    sums = "".join(
        f"{hashlib.md5(path.read_bytes()).hexdigest()}  {path.relative_to(tree)}\n"
        for path in sorted(tree.rglob("*"))
        if path.is_file() and not path.is_symlink()
    )
    (control := tree / "DEBIAN").mkdir()
    (control / "md5sums").write_text(sums)
    for name in ("postinst", "prerm", "postrm"):
        Path(shutil.copy(TEMPLATES / name, control)).chmod(0o755)
    shutil.copy(TEMPLATES / "control", work / "debian")
    within = *tools.prefix, "env", "-C", work
    run(*within, "dpkg-shlibdeps", *(p for p in tree.rglob("*.so") if p.is_file()))
    run(*within, "dpkg-gencontrol", f"-P{tree}", f"-Vpython:Depends=python{tools.python_version}")


if __name__ == "__main__":
    main()
