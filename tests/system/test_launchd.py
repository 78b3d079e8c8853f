"""The launchd service, staged under a folder. No job is ever loaded."""

import os
import plistlib
import pwd
import stat
import subprocess
import sys

import pytest

from turnout.core.errors import Failure
from turnout.service import install, launchd, python_copy_darwin
from turnout.service.install_darwin import Launchd
from turnout.service.layout import Layout


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_install_then_uninstall(tmp_path, monkeypatch, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    monkeypatch.setenv("SUDO_USER", "daemon")
    home = tmp_path / pwd.getpwnam("daemon").pw_dir.lstrip("/")
    mine = home / "Library/Application Support/turnout/config.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text("kill_switch: on\n")
    layout = Layout(tmp_path)
    if sys.platform != "darwin":  # this Python is really copied and run, but it is no Mach-O
        monkeypatch.setattr(python_copy_darwin, "_tool", lambda *_: "")

    said = "\n".join(install.install(Launchd(layout), layout, None, False))
    assert f"Adopted {mine}" in said and "Started nothing" in said
    assert "- daemon" in layout.config.read_text()
    file = tmp_path / "Library/LaunchDaemons/turnout.plist"
    assert (file.stat().st_uid, stat.S_IMODE(file.stat().st_mode)) == (0, 0o644)
    job = plistlib.loads(file.read_bytes())
    assert job["Label"] == file.stem and job["RunAtLoad"] is job["KeepAlive"] is True
    assert os.access(f"{tmp_path}{job['ProgramArguments'][0]}", os.X_OK)
    assert f"{tmp_path}{job['EnvironmentVariables']['TURNOUT_CONFIG']}" == str(layout.config)
    log_folder = os.path.dirname(f"{tmp_path}{job['StandardErrorPath']}")
    assert stat.S_IMODE(os.stat(log_folder).st_mode) == 0o700

    program = tmp_path / "opt/turnout"
    assert (program / "bin/python").resolve().parent == program / "python/bin"
    assert "home = /opt/turnout/python/bin\n" in (program / "pyvenv.cfg").read_text()
    assert {(path.stat().st_uid, path.stat().st_mode & 0o022) for path in program.rglob("*")} == {
        (0, 0)
    }
    asked = "import os; print(os.__file__, os.environ['SSL_CERT_FILE'], os.environ['OPENSSL_CONF'])"
    python = (program / "bin/python").resolve()
    module, *settings = subprocess.check_output([python, "-Ic", asked], env={}, text=True).split()
    assert module.startswith(f"{program}/") and settings == ["/etc/ssl/cert.pem", "/dev/null"]

    list(install.uninstall(Launchd(layout), layout))
    left = {path for path in tmp_path.rglob("*") if path.is_symlink() or path.is_file()}
    assert left == {mine, mine.parent / "from-service/config.yaml"}
    assert list(install.uninstall(Launchd(layout), layout)) == ["The service is not installed."]


def test_each_library_that_a_user_could_change_is_copied(tmp_path, monkeypatch):
    """A file here holds its load commands as text, and the three tools are models."""
    signed = set()

    def binary(name, *commands):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{kind} {target}\n" for kind, target in commands))
        return path

    def commands_of(path):
        return [tuple(line.split(" ", 1)) for line in path.read_text().splitlines()]

    def tool(name, *arguments):
        *words, file = arguments
        if name == "codesign":
            signed.add(file)
        while name == "install_name_tool" and words:
            signed.discard(file)
            if words.pop(0) == "-change":
                old, new = f" {words.pop(0)}\n", f" {words.pop(0)}\n"
            else:
                old, new = f"LC_RPATH {words.pop(0)}\n", ""
            file.write_text(file.read_text().replace(old, new))
        return 2 * "".join(  # once for each architecture
            f"Load command 9\n          cmd {kind}\n      cmdsize 56\n"
            f"         {'path' if kind == 'LC_RPATH' else 'name'} {target} (offset 24)\n"
            for kind, target in commands_of(file)
        )

    monkeypatch.setattr(python_copy_darwin, "_tool", tool)
    load, system = "LC_LOAD_DYLIB", ("LC_LOAD_DYLIB", "/usr/lib/libSystem.B.dylib")
    crypto = binary("home brew/libcrypto.dylib", system)
    ssl = binary("home brew/libssl.dylib", (load, "@loader_path/libcrypto.dylib"))
    binary("packages/.dylibs/own.dylib", system)
    own = (load, "@loader_path/.dylibs/own.dylib")
    module = binary(
        "packages/module.so",
        *(("LC_RPATH", crypto.parent), (load, ssl), (load, "@rpath/libcrypto.dylib"), own, system),
    )
    (folder := tmp_path / "lib").mkdir()
    linker = python_copy_darwin.Relinker(folder, tmp_path, module.parent)
    linker.relink(module, module)

    first, second = ((load, f"@executable_path/../lib/{n}.dylib") for n in (0, 1))
    assert commands_of(module) == [first, second, own, system]
    assert [commands_of(path) for path in sorted(folder.iterdir())] == [[second], [system]]
    assert signed == {module, folder / "0.dylib"}
    assert commands_of(ssl) == [(load, "@loader_path/libcrypto.dylib")]
    broken = binary("packages/broken.so", (load, "@rpath/gone.dylib"))
    with pytest.raises(Failure, match="needs @rpath/gone"):
        linker.relink(broken, broken)


@pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
def test_launchds_restart_leaves_the_kill_switch_closed(lab, turnout):
    before = lab.host.state()
    variables = plistlib.loads(launchd.job())["EnvironmentVariables"]
    turnout.env["TURNOUT_SIGTERM"] = variables["TURNOUT_SIGTERM"]
    turnout.configure(nodes=["socks"], gateway={"enabled": True}, kill_switch="on")
    turnout.start()
    assert turnout.stop() == 0
    assert "already in place" in turnout("service", "guard")
    turnout("down")
    assert lab.host.state() == before


@pytest.mark.other_os
@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")
def test_macos_accepts_the_job_and_answers_about_it(tmp_path):
    (file := tmp_path / "turnout.plist").write_bytes(launchd.job())
    subprocess.run(["/usr/bin/plutil", "-lint", file], check=True)
    assert not launchd.is_loaded() or launchd.JOB_FILE.exists()
