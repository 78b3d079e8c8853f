import pytest

from tests.apps.discovery.files import entry, program, shortcut, write
from turnout.apps.catalog import Catalog
from turnout.apps.model import Signs

GAME = Signs(paths=("/srv/My Game/run",))
TOOL = Signs(names=("some-tool",))


def found(share, command, *more, identity="it"):
    entry(share, identity, command, *more)
    return next(app for app in Catalog().apps() if app.id == identity)


@pytest.mark.parametrize(
    ("command", "signs"),
    [
        ('env -u A B=1 "/srv/My Game/run" %U', GAME),
        (r"/srv/My\\ Game/run", GAME),
        ("sudo -u me nice -n 5 gamemoderun taskset -c 0 '/srv/My Game/run'", GAME),
        ("""bash -lc "cd '/srv/My Game' && ./run >/dev/null 2>&1 | tee log; read" """, GAME),
        ("""sh -c 'D="/srv/My Game"; exec "$D/run" "$@"' sh %f""", GAME),
        ("""sh -c 'some-tool "$(dirname "$1")" || notify-send no' sh %f""", TOOL),
        ("sh -c 'pgrep some-tool || some-tool'", TOOL),
        ("sh -c '$HOME/../$X/some-tool'", TOOL),
        ("env -S 'A=1 some-tool -v'", TOOL),
        ("xterm -e some-tool", TOOL),
        ("gamescope -W 800 -- some-tool", TOOL),
        ("flatpak run --command=x --file-forwarding a.b.C @@u %U @@", Signs(flatpak="a.b.C")),
        ("env HINT=/x /snap/bin/office.writer %u", Signs(snap="office")),
        ("snap run chat", Signs(snap="chat")),
        (r"wine C:\\\\windows\\\\start.exe /Unix /c/My\\ Ed.exe", Signs(names=("My Ed.exe",))),
        ("wine start /unix /nowhere/Pad.lnk", Signs(names=("Pad.exe",))),
        ("steam steam://rungameid/42", Signs(steam="42")),
        ("flatpak run com.valvesoftware.Steam -applaunch 42", Signs(steam="42")),
        ("python3.12 -W ignore /srv/x.py", Signs(paths=("/srv/x.py",))),
        ("java -Xmx1g -jar /srv/x.jar", Signs(paths=("/srv/x.jar",))),
        ("electron28 /srv/app.asar", Signs(paths=("/srv/app.asar",))),
    ],
)
def test_a_launcher_is_seen_through(share, command, signs):
    app = found(share, command)
    assert (app.signs, app.rule) == (signs, "app:it")


@pytest.mark.parametrize(
    "command",
    [
        "sh",
        "env A=1",
        "flatpak update",
        "sh -c '$(cat choice)'",
        "python3 -c pass",
        "java -cp x Main",
        "wine start /unix %f",
        "xdg-open https://site.example",
        "chromium --app-id=abc",
        "firefox https://site.example",
        "flatpak run com.google.Chrome --app=https://site.example",
        "lutris lutris:rungameid/1",
        "env " * 100 + "x",
    ],
)
def test_a_launcher_alone_gives_no_rule(share, command):
    app = found(share, command)
    assert (app.signs, app.rule) == (Signs(), None)


def test_an_id_that_names_a_launcher_is_not_the_rule(share):
    assert found(share, "sh -c some-tool", identity="sh").rule == "app:some-tool"


def test_no_command_is_run(share, tmp_path):
    found(share, f"sh -c 'x $(touch {tmp_path}/ran); touch {tmp_path}/ran'")
    assert not (tmp_path / "ran").exists()


def test_a_wrapper_script_gives_only_its_own_folder(share, tmp_path):
    script = f"#!/bin/sh\nNAME=surf\nLIB={tmp_path}/lib/$NAME\nexec $LIB/surf-bin\n"
    own, other = (write(tmp_path / "bin" / name, script, 0o755) for name in ("surf", "mail"))
    assert found(share, "surf").signs == Signs(
        paths=(str(own),), folders=(f"{tmp_path}/lib/surf/",)
    )
    assert found(share, "mail").signs == Signs(paths=(str(other),))


def test_a_link_gives_both_paths_unless_it_leads_to_a_launcher(share, tmp_path):
    real = program(tmp_path / "real")
    (tmp_path / "link").symlink_to(real)
    (tmp_path / "applet").symlink_to(program(tmp_path / "busybox"))
    assert found(share, f"{tmp_path}/link").signs.paths == (f"{tmp_path}/link", str(real))
    assert found(share, f"{tmp_path}/applet").signs.paths == (f"{tmp_path}/applet",)


def test_a_wine_shortcut_is_read(share, tmp_path):
    link = write(tmp_path / "Editor.lnk", shortcut(r"C:\Tools\ed64.exe"))
    assert found(share, f"wine start /unix {link}").signs.names == ("ed64.exe",)
