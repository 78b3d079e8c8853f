"""Builds a Debian disk image from this machine's own apt sources, and keeps it under build/."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.lab import plan

CHECKOUT = Path(__file__).parent.parent
USER = "owner"
# No compiler and no pip, so that the package has to do without.
PACKAGES = """
    systemd-sysv udev kmod dbus systemd-resolved libnss-resolve network-manager libpam-systemd sudo
    ufw nftables openssh-server python3 ca-certificates iproute2 procps curl wireguard-go
""".split()  # noqa: SIM905
FILES = {
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/sudoers.d/owner": f"{USER} ALL=(ALL) NOPASSWD: ALL\n",
    "etc/NetworkManager/system-connections/uplink.nmconnection": """\
[connection]
id=uplink
type=ethernet
interface-name=eth0
""",
    "etc/NetworkManager/system-connections/lan.nmconnection": f"""\
[connection]
id=lan
type=ethernet
interface-name=eth1
[ipv4]
method=manual
address1={plan.LAN_GATEWAY.v4}/24
[ipv6]
method=manual
address1={plan.LAN_GATEWAY.v6}/64
""",
}
# Runs mmdebstrap with a handler for arm64 programs that only its user namespace has.
EMULATING = r"""
    mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
    mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
    printf %s ":arm64:M::$magic:$mask:$(command -v qemu-aarch64-static):F" \
        >/proc/sys/fs/binfmt_misc/register
    exec "$@"
"""


class Image(NamedTuple):
    folder: Path
    suite: str
    arch: str


def build(suite, arch):
    """Returns the kept image, unless this file has changed since it was built."""
    folder = CHECKOUT / "build/booted" / f"{suite}-{arch}"
    stamp, recipe = folder / "recipe", hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != recipe:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        root = folder / "root"
        _bootstrap(root, suite, arch)
        _configure(root, folder / "key")
        for name, pattern in (("kernel", "vmlinuz-*"), ("initrd", "initrd.img-*")):
            shutil.copy(next((root / "boot").glob(pattern)), folder / name)
        _run("mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk", "4G")
        shutil.rmtree(root)
        stamp.write_text(recipe)
    return Image(folder, suite, arch)


def _bootstrap(root, suite, arch):
    sources = subprocess.check_output([CHECKOUT / ".ci/debian-sources", suite], text=True)
    command = [
        "mmdebstrap",
        "--mode=root",
        "--variant=minbase",
        "--skip=check/qemu",
        f"--architectures={arch}",
        f"--include=linux-image-cloud-{arch},{','.join(PACKAGES)}",
        '--aptopt=Acquire::Check-Valid-Until "false"',  # a caching mirror may lag
        f'--customize-hook=chroot "$1" useradd --create-home --shell /bin/bash {USER}',
        suite,
        root,
        *sources.splitlines(),
    ]
    if arch == subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip():
        _run("unshare", "--mount", *command)
        return
    # The shell waits for its ids to be mapped, and gains its rights by the exec that follows.
    waiting = ["unshare", "--user", "--mount", "sh", "-c", 'echo; read _; exec "$@" >&2', "sh"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*waiting, "sh", "-ec", EMULATING, "sh", *command], **pipes) as child:
        child.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{child.pid}/{name}").write_text("0 0 65536")
        child.communicate(b"\n")
    assert child.returncode == 0, "mmdebstrap failed; emulating arm64 needs Linux 6.7"


def _configure(root, key):
    for name, text in FILES.items():
        (root / name).write_text(text)
        (root / name).chmod(0o600 if name.endswith(("nmconnection", USER)) else 0o644)
    (root / "etc/resolv.conf").unlink()
    (root / "etc/resolv.conf").symlink_to("../run/systemd/resolve/stub-resolv.conf")
    for source in (root / "etc/apt/sources.list", *(root / "etc/apt/sources.list.d").iterdir()):
        source.unlink(missing_ok=True)
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    home = root / "home" / USER
    (home / ".ssh").mkdir()
    shutil.copy(key.with_suffix(".pub"), home / ".ssh/authorized_keys")
    for path in (home / ".ssh", home / ".ssh/authorized_keys"):
        os.chown(path, home.stat().st_uid, home.stat().st_gid)


def _run(*command):
    subprocess.run(command, check=True)
