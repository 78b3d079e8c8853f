"""Writes the files that installers leave behind."""

import shutil
import struct


def write(path, content, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)
    return path


def program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(shutil.which("sleep"), path)


def entry(data_folder, identity, command, *more):
    lines = ["[Desktop Entry]", "Type=Application", f"Name={identity}", f"Exec={command}", *more]
    return write(data_folder / "applications" / f"{identity}.desktop", "\n".join(lines) + "\n")


def shortcut(target, arguments=""):
    header = bytes.fromhex("4c0000000114020000000000c000000000000046") + struct.pack("<I", 0xA3)
    path = target.encode("cp1252") + b"\0"
    info = struct.pack("<7I", 29 + len(path), 28, 1, 0, 28, 0, 28 + len(path)) + path + b"\0"
    strings = struct.pack("<H", len(arguments)) + arguments.encode("utf-16-le")
    return header.ljust(0x4C, b"\0") + b"\2\0\0\0" + info + strings
