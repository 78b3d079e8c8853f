"""Each kind of socket and of program, with real processes."""

import asyncio
import os
import pwd
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.apps.owner_bench import on_bench
from turnout.apps.model import App, Signs
from turnout.apps.process_model import script_in

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
PYTHON = os.path.realpath(sys.executable)


@on_bench
async def test_names_paths_folders_and_links(bench):
    long = bench.copy("socat", "My Game/bin/a-name-longer-than-fifteen")
    other = bench.copy("socat", "My Game 2/a-name-longer-than-sixteen")
    link = bench.folder / "a-link-longer-than-fifteen"
    link.symlink_to(long)
    (bench.folder / "alias").symlink_to(bench.folder / "My Game")
    common = {
        "app:a-name-longer-than-fifteen",
        f"process:{long}",
        f"app:{link}",
        f"app:{bench.folder}/My Game/",
        f"app:{bench.folder}/alias/",
    }
    await bench.owners.configure({*common, f"app:{link.name}"})
    assert await bench.keys(long, *bench.arguments) == common
    assert await bench.keys(link, *bench.arguments) == {*common, f"app:{link.name}"}
    assert await bench.keys(other, *bench.arguments) == set()
    assert await bench.keys(long, *bench.arguments, executable=other) == set()
    assert bench.owners.of_program(long, 0).keys == common


@on_bench
async def test_a_binary_replaced_before_the_rule_was_added(bench):
    program = bench.copy("socat", "tool")
    child = bench.start(program, *bench.arguments)
    peer = await bench.accept()
    os.replace(bench.copy("true", "new"), program)
    await bench.owners.configure({f"process:{program}", "process:tool"})
    owner = await bench.owner_at(peer)
    assert (owner.pid, owner.path, len(owner.keys)) == (child.pid, program, 2)
    assert bench.owners.find("tcp", peer, bench.address) == owner


@on_bench
async def test_scripts(bench):
    script = bench.script("a-script-with-a-long-name.py", f"#!{PYTHON} -S\n{bench.python}")
    interpreter = f"process:{PYTHON}"
    keys = {"process:a-script-with-a-long-name.py", f"process:{script}", interpreter}
    await bench.owners.configure(keys)
    assert await bench.keys(script) == keys
    assert await bench.keys(PYTHON, "-W", "ignore", Path(script).name, cwd=bench.folder) == keys
    assert await bench.keys(PYTHON, "-c", bench.python, script) == {interpreter}
    await bench.owners.configure({f"app:{script}", interpreter}, track=False)
    assert bench.owners.of_program(script, 0).keys == {f"app:{script}", interpreter}


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("bash -eo pipefail run.sh", "run.sh"),
        ("bash -lc run.sh", None),
        ("java -cp lib -jar game.jar", "game.jar"),
        ("node -e code file", None),
        ("cat run.sh", None),
    ],
)
def test_the_script_among_arguments(command, script):
    words = command.split()
    assert script_in(words, words[0], words[0]) == script


@on_bench
async def test_wine_steam_and_appimages(bench):
    wine = bench.copy("socat", "wine64-preloader")
    bench.apps = [
        App(id="game", name="G", category="game", source="steam", rule=None, signs=Signs(steam="7"))
    ]
    windows = {"app:GAME.EXE", "app:c:\\games\\", f"app:{bench.folder}/drive_c/Games/"}
    image = bench.script("Tool.AppImage", "")
    await bench.owners.configure({*windows, "app:game", "app:Tool.AppImage", f"app:{image}"})
    options = {"executable": wine, "env": {"WINEPREFIX": str(bench.folder)}}
    assert await bench.keys("C:\\Games\\Game.exe", *bench.arguments, **options) == windows
    assert await bench.keys("C:\\Other.exe", *bench.arguments, **options) == set()
    assert await bench.keys(wine, *bench.arguments, env={"SteamAppId": "7"}) == {"app:game"}
    for mount in (".mount_Tool1", ".mount_Tool2"):
        inner = bench.copy("socat", f"{mount}/usr/bin/inner")
        environment = {"APPIMAGE": image, "APPDIR": str(bench.folder / mount)}
        keys = await bench.keys(inner, *bench.arguments, env=environment)
        assert keys == {"app:Tool.AppImage", f"app:{image}"}
    assert await bench.keys(wine, *bench.arguments, env=environment) == set()


@needs_root
@on_bench
async def test_a_flatpak_has_an_id_and_none_of_the_hosts_paths(bench):
    tool = bench.copy("true", "app/tool")
    root = bench.folder / "root"
    bench.copy("socat", f"root{tool}")
    bench.script("root/.flatpak-info", "[Application]\nname=org.example.Tool\nruntime=x\n")
    await bench.owners.configure({"app:org.example.Tool", f"app:{tool}", "app:tool"})
    enter = f"""
        cd {root}; mount --bind . .; cd {root}; mkdir old
        for name in usr lib lib64 dev; do
            [ -e /$name ] && mkdir $name && mount --rbind /$name $name
        done
        pivot_root . old; exec "$@"
    """
    keys = await bench.keys("unshare", "-m", "sh", "-c", enter, "sh", tool, *bench.arguments)
    assert keys == {"app:org.example.Tool", "app:tool"}


@needs_root
@on_bench
async def test_ids_in_control_groups(bench):
    scopes = {
        "app:spotify": "snap.spotify.spotify-0b1e.scope",
        "app:org.example.my-app": "app-flatpak-org.example.my\\x2dapp-42.scope",
    }
    for key, scope in scopes.items():
        # The file is replaced in a private namespace, so the machine's groups are left alone.
        groups = bench.script("cgroup", f"0::/user.slice/app.slice/{scope}\n")
        child = bench.start("socat", *bench.arguments)
        peer = await bench.accept()
        look = f"""
import asyncio
from turnout.apps.owners.lookup import Owners
async def main():
    owners = Owners(lambda uids: [])
    await owners.configure({list(scopes)})
    print(*(await owners.search("tcp", {peer}, {bench.address})).keys)
asyncio.run(main())
"""
        mount = f'mount --bind {groups} /proc/{child.pid}/cgroup && exec "$@"'
        command = ["unshare", "-m", "sh", "-c", mount, "sh", sys.executable, "-c", look]
        assert subprocess.check_output(command, text=True).split() == [key]


@on_bench
async def test_unconnected_dual_stack_and_rewritten_sockets(bench):
    await bench.owners.configure({f"process:{PYTHON}"})
    far = ("127.0.0.1", bench.address[1])
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")):
        with socket.socket(family, socket.SOCK_DGRAM) as udp, socket.socket(family) as tcp:
            udp.bind(("", 0))
            near = ("127.0.0.1", udp.getsockname()[1])
            for remote in (far, None):
                assert (await bench.owners.search("udp", near, remote)).pid == os.getpid()
            udp.connect((host, far[1]))
            tcp.bind(("", 0))  # or another test's connection may share the port
            tcp.connect((host, far[1]))
            for transport, local in (("udp", near), ("tcp", await bench.accept())):
                assert bench.owners.find(transport, local, far).pid == os.getpid()
                assert bench.owners.find(transport, local, None).pid == os.getpid()
                rewritten = await bench.owners.search(transport, local, ("127.0.0.9", 9))
                assert rewritten.pid == os.getpid()
    assert await bench.owners.search("tcp", bench.address, ("127.0.0.9", 9)) is None


@on_bench
async def test_users_alone_seek_no_process_and_no_keys_seek_nothing(bench):
    bench.start("socat", *bench.arguments)
    peer = await bench.accept()
    assert await bench.owner_at(peer) is None
    mine = {f"user:{os.getuid()}", f"user:{pwd.getpwuid(os.getuid()).pw_name}"}
    await bench.owners.configure({*mine, "user:54321", "user:no-such-user"})
    owner = bench.owners.find("tcp", peer, bench.address)
    assert (owner.pid, owner.keys, bench.owners.seeks_processes) == (None, mine, False)


@on_bench
async def test_old_processes_are_found_together_and_resolvers_marked(bench):
    await bench.owners.configure({"process:dnsmasq"})
    program = bench.copy("socat", "dnsmasq")
    children = {bench.start(program, *bench.arguments).pid for _ in range(20)}
    peers = [await bench.accept() for _ in children]
    owners = await asyncio.gather(*map(bench.owner_at, peers))
    assert {owner.pid for owner in owners if owner.is_resolver} == children


@on_bench
async def test_a_socket_shared_across_fork_is_its_makers(bench):
    await bench.owners.configure({"process:bash"})
    script = f"exec 3<>/dev/tcp/127.0.0.1/{bench.address[1]}; (echo; exec cat <&3); true"
    child = bench.start("bash", "-c", script, stdout=subprocess.PIPE)
    child.stdout.readline()
    assert (await bench.owner_at(await bench.accept())).pid == child.pid


@on_bench
async def test_an_application_installed_later_is_noticed(bench):
    program = bench.copy("socat", "fetcher")
    await bench.owners.configure({"app:org.example.F"})
    signs = Signs(paths=(program,))
    bench.apps = [
        App(id="org.example.F", name="F", category="other", source="desktop", rule="", signs=signs)
    ]
    bench.start(program, *bench.arguments)
    peer = await bench.accept()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("turnout.apps.owners.lookup.RELOAD_SECONDS", 0)
        async with asyncio.timeout(20):
            while not (owner := await bench.owner_at(peer)).keys:
                await asyncio.sleep(0.01)
    assert owner.app_id == "org.example.F"
    assert bench.owners.of_program("org.example.F", 0).keys == {"app:org.example.F"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_program_with_many_sockets_needs_no_scan_of_all_processes():
    from turnout.apps.owners.system_linux import RecentHolders

    holders, chance = RecentHolders(), random.Random(1)
    sockets = [socket.socket() for _ in range(300)]
    try:
        for each in sockets:
            holders.remember(os.getpid(), each.fileno())
        for _ in range(100):
            sockets.pop(chance.randrange(len(sockets))).close()
            sockets.append(socket.socket())
            assert holders.find(os.fstat(sockets[-1].fileno()).st_ino) == os.getpid()
    finally:
        for each in sockets:
            each.close()
