"""Owners on macOS: the records as a C compiler lays them out, and on a Mac the real calls."""

import asyncio
import ctypes
import os
import socket
import sys
from ctypes import c_int16, c_int32, c_uint8, c_uint16, c_uint32, c_uint64

import pytest

from turnout.apps.discovery.system_darwin import app_of
from turnout.apps.owners import system_darwin
from turnout.apps.owners.lookup import Owners, open_system
from turnout.apps.owners.matching import Matcher
from turnout.apps.owners.system_darwin import DarwinSystem
from turnout.apps.process_model import Socket
from turnout.core.addresses import pack

HERE, THERE, ELSEWHERE = ("192.0.2.1", 50000), ("198.51.100.1", 443), ("198.51.100.2", 443)
on_a_mac = pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")


def structure(*groups):
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    body = {"_pack_": 4, "_layout_": "ms", "_fields_": fields}
    return type("Record", (ctypes.Structure,), body)


Inpcb = structure(
    (c_uint32, "length kind"),
    (c_uint64, "inpp"),
    (c_uint16, "fport lport"),
    (c_uint64, "ppcb gencnt"),
    (c_uint32, "flags flow"),
    (c_uint8, "vflag ttl protocol"),
    (c_uint32 * 4, "faddr laddr"),
    (c_uint32, "tos hlim cksum hops flowhash flags2"),
)
XSocket = structure(
    (c_uint32, "length kind"),
    (c_uint64, "so"),
    (c_int16, "type"),
    (c_uint32, "options"),
    (c_int16, "linger state"),
    (c_uint64, "pcb"),
    (c_int32, "protocol family"),
    (c_int16, "qlen incqlen qlimit timeo error"),
    (c_int32, "pgid oobmark uid last_pid e_pid"),
)
BsdInfo = structure(
    (c_uint32, "flags status xstatus pid ppid uid gid ruid rgid svuid svgid rfu"),
    (c_uint8 * 16, "comm"),
    (c_uint8 * 32, "name"),
    (c_uint32, "nfiles pgid pjobc tdev tpgid nice"),
    (c_uint64, "seconds microseconds"),
)


def record(kind, data):
    head = len(data).to_bytes(4, "little") + kind.to_bytes(4, "little")
    return head + data[8:] + bytes(-len(data) % 8)


def entry(pid, local, remote=("::", 0), vflag=1, delegator=0, added=0):
    near, far = (
        (c_uint32 * 4).from_buffer_copy(pack(end[0]).rjust(16, b"\0")) for end in (local, remote)
    )
    ports = {"lport": socket.htons(local[1]), "fport": socket.htons(remote[1])}
    inpcb = Inpcb(vflag=vflag, laddr=near, faddr=far, **ports)
    owner = bytes(XSocket(uid=501, last_pid=pid, e_pid=delegator)) + bytes(added)
    others = [record(kind, bytes(size)) for kind, size in ((2, 32), (4, 32), (8, 136), (32, 204))]
    return b"".join((record(0x10, bytes(inpcb)), record(1, owner), *others))


def table(*entries):
    generation = record(len(entries), bytes(24))
    return generation + b"".join(entries) + generation


def pid_in(data, transport, local, remote):
    holder = system_darwin.holder_in(data, transport, local, remote)
    return holder and holder.pid


@pytest.mark.parametrize("added", [0, 28], ids=["macOS 12", "macOS 13"])
def test_a_connection_is_found_by_both_ends(added):
    data = table(
        entry(9, HERE, added=added),
        entry(10, HERE, ELSEWHERE, added=added),
        entry(11, HERE, THERE, added=added),
    )
    assert system_darwin.holder_in(data, "tcp", HERE, THERE) == (501, 11, 0)
    assert pid_in(data, "tcp", HERE, ("198.51.100.3", 443)) is None
    assert pid_in(data, "tcp", HERE, None) is None


def test_the_closest_udp_socket_wins_and_a_tie_is_unknown():
    anywhere = entry(1, ("::", HERE[1]), vflag=3)
    assert pid_in(table(anywhere), "udp", HERE, THERE) == 1
    assert pid_in(table(anywhere), "udp", ("2001:db8::1", HERE[1]), None) == 1
    assert pid_in(table(anywhere, entry(2, HERE)), "udp", HERE, THERE) == 2
    assert pid_in(table(entry(3, HERE, THERE), entry(2, HERE)), "udp", HERE, THERE) == 3
    assert pid_in(table(entry(2, HERE), entry(4, HERE)), "udp", HERE, THERE) is None
    assert pid_in(table(entry(5, ("::", HERE[1]), vflag=2)), "udp", HERE, THERE) is None
    assert pid_in(table(entry(0, HERE)), "udp", HERE, THERE) is None


def test_a_link_local_address_loses_its_embedded_index():
    data = table(entry(7, ("fe80:4::1", 5), ("fe80:4::2", 6), vflag=2))
    assert pid_in(data, "tcp", ("fe80::1", 5), ("fe80::2", 6)) == 7


def test_an_empty_table_has_no_owner_and_a_strange_one_is_an_error():
    assert pid_in(table()[:24], "tcp", HERE, THERE) is None
    for data in (table(bytes(64)), table(record(0x10, bytes(40))), table(entry(1, HERE))[:100]):
        with pytest.raises(OSError, match="unknown layout"):
            system_darwin.holder_in(data, "tcp", HERE, THERE)


def test_a_socket_opened_for_an_app_is_that_apps():
    class Recorded:
        def sockets(self, transport):
            return table(entry(11, HERE, THERE, delegator=12))

        def process(self, pid):
            return bytes(BsdInfo(status=2, uid=502))

    assert DarwinSystem(Recorded()).socket("tcp", HERE, THERE) == Socket(12, 502)


def test_process_records():
    info = BsdInfo(status=2, ppid=3, uid=501, pgid=4, seconds=5, microseconds=6)
    assert ctypes.sizeof(info) == system_darwin.BSD_INFO_BYTES
    assert system_darwin.process_in(bytes(info)) == (3, 501, 4, 5_000_006)
    assert (
        system_darwin.process_in(bytes(BsdInfo(status=5))) is system_darwin.process_in(b"") is None
    )
    assert system_darwin.folder_in(b"\1" * 152 + b"/Users/me\0junk") == "/Users/me"
    assert system_darwin.arguments_in(b"\3\0\0\0/bin/sh\0\0\0sh\0\0a b\0KEY=x\0") == [
        "sh",
        "",
        "a b",
    ]
    assert system_darwin.arguments_in(b"") == []


def test_a_helper_belongs_to_the_outermost_bundle():
    bundle = "/Applications/Foo.app"
    path = f"{bundle}/Contents/Frameworks/Foo Helper.app/Contents/MacOS/Foo Helper"
    keys = {"app:Foo", f"app:{bundle}", "app:com.example.foo", "process:Foo Helper"}
    matcher = Matcher(keys, [app_of(bundle, {"CFBundleIdentifier": "com.example.foo"})])
    assert matcher.judge(system_darwin.program_of(path, [path], "/"), ()) == (
        keys,
        "com.example.foo",
    )
    other = system_darwin.program_of("/Applications/Foo.application/run", [], "/")
    assert matcher.judge(other, ()) == (set(), None)


def test_a_script_is_known_by_its_own_name():
    python = "/Library/Frameworks/Python.framework/Resources/Python.app/Contents/MacOS/Python"
    program = system_darwin.program_of(python, [python, "-u", "./sync.py"], "/Users/me")
    assert (program.name, program.path) == ("sync.py", "/Users/me/sync.py")


@pytest.mark.other_os
@on_a_mac
def test_the_kernel_describes_this_process():
    system, pid = open_system(), os.getpid()
    assert pid in system.pids()
    assert system.status(pid)[:3] == (os.getppid(), os.getpgrp(), os.getsid(0))
    assert os.path.isfile(system.program(pid).executable)
    assert os.geteuid() in system.active_uids()


@pytest.mark.other_os
@on_a_mac
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_the_kernel_names_a_sockets_owner(host, transport):
    async def owner_of(local, remote):
        owners = Owners(lambda uids: ())
        try:
            await owners.configure(["app:anything"])
            return await owners.search(transport, local, remote)
        finally:
            owners.close()

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    kind = socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM
    with socket.create_server((host, 0), family=family) as far, socket.socket(family, kind) as near:
        near.connect(far.getsockname())
        owner = asyncio.run(owner_of(near.getsockname()[:2], far.getsockname()[:2]))
    assert (owner.pid, owner.uid) == (os.getpid(), os.geteuid())
