"""Programs that only start something else, and so never stand for an application."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHELLS = _words("sh bash dash zsh ksh mksh ash fish csh tcsh")

# Each runs the command that follows its options: those that take a value, and how many plain
# arguments stand before the command.
WRAPPERS: dict[str, tuple[frozenset[str], int]] = {
    **dict.fromkeys(
        _words(
            "command nohup setsid gamemoderun mangohud primusrun prime-run pvkrun optirun "
            "torsocks torify firejail dbus-launch dbus-run-session systemd-inhibit busybox "
            "steam-run appimage-run padsp aoss unbuffer time flatpak-spawn obs-gamecapture"
        ),
        (frozenset(), 0),
    ),
    "exec": (_words("-a"), 0),
    "env": (_words("-u --unset -C --chdir -a --argv0"), 0),
    "nice": (_words("-n --adjustment"), 0),
    "ionice": (_words("-c -n --class --classdata"), 0),
    "stdbuf": (_words("-i -o -e"), 0),
    "chrt": (frozenset(), 1),
    "taskset": (frozenset(), 1),
    "flock": (_words("-w -E"), 1),
    "timeout": (_words("-k -s --kill-after --signal"), 1),
    "switcherooctl": (_words("-g --gpu"), 1),
    "systemd-run": (_words("-u --unit -p --property -E --setenv --slice"), 0),
    "systemd-cat": (_words("-t -p"), 0),
    **dict.fromkeys(_words("proxychains proxychains4"), (_words("-f"), 0)),
    **dict.fromkeys(
        _words("sudo doas pkexec run0 gksu gksudo kdesu kdesudo lxqt-sudo su-to-root"),
        (_words("-u --user -g --group -p -D"), 0),
    ),
}

# The command follows `--`.
SANDBOXES = _words("bwrap gamescope uwsm uwsm-app distrobox distrobox-enter turnout")
# Applications themselves, unless they are given a command.
TERMINALS = _words(
    "xterm uxterm urxvt konsole gnome-terminal xfce4-terminal mate-terminal lxterminal "
    "alacritty kitty foot wezterm terminator tilix ghostty x-terminal-emulator"
)
# Applications themselves, unless they are given an address to open.
OPENERS = re.compile(
    r"firefox|librewolf|waterfox|chrom(e|ium)|brave|vivaldi|opera\b|edge\b|epiphany|falkon"
    r"|browser|lutris|heroic|bottles|itch\b|steam",
    re.IGNORECASE,
)
WINE = re.compile(r"wine(32|64)?(-(stable|staging|development|preloader))?|proton|umu-run")
INTERPRETERS = re.compile(
    r"(pythonw?|pypy|perl|ruby|node(js)?|php|lua(jit)?|javaw?|mono|dotnet|electron|gjs(-console)?"
    r"|tclsh|wish|love|bun|deno)-?[\d.]*"
)
# What these start cannot be told from their arguments.
_OPAQUE = _words(
    "flatpak snap xdg-open gio gtk-launch gapplication exo-open kde-open kde-open5 kioclient "
    "kioclient5 dbus-send gdbus qdbus busctl systemctl su runuser docker podman toolbox npx "
    "wineserver start cmd powershell pwsh rundll32 msiexec wscript cscript explorer mmc "
    "true false xargs"
)
# They surround the real command in a shell line.
CHORES = _words(
    ": . [ [[ test cd echo printf export unset set source sleep read wait exit trap umask ulimit "
    "mkdir rm cp mv ln touch cat tee grep pgrep pidof kill pkill killall which type logger clear "
    "notify-send xhost xrandr xset setxkbmap true false fi done for case esac }"
)


def base_name(path: str) -> str:
    """The last part of a Unix or a Windows path."""
    return path.replace("\\", "/").rpartition("/")[2]


def is_launcher(program: str) -> bool:
    name = base_name(program)
    if name.lower().endswith(".exe"):
        name = name[:-4].lower()
    return (
        any(name in names for names in (SHELLS, WRAPPERS, SANDBOXES, _OPAQUE))
        or WINE.fullmatch(name) is not None
        or INTERPRETERS.fullmatch(name) is not None
    )
