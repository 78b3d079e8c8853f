"""The service's units, and systemctl."""

import re
from pathlib import Path

from turnout.firewall.boot import SYSTEMD_FOLDER
from turnout.service import commands
from turnout.service.layout import GUARD, SERVICE
from turnout.storage.keys import OWN_KEY_FOLDER
from turnout.storage.paths import SYSTEM_CONFIG, SYSTEM_STATE

SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NETWORK_MANAGER_CONFIG = """\
# Turnout sets up its own links and their DNS servers.
[device-turnout]
match-device=interface-name:turnout*
managed=0
"""

_SANDBOX = f"""\
Environment=TURNOUT_CONFIG={SYSTEM_CONFIG} TURNOUT_STATE={SYSTEM_STATE}
Environment=PATH={SERVICE_PATH}
StateDirectory={SYSTEM_STATE.name}
# Set again before each command. control.users must pass through it to the socket.
StateDirectoryMode=0711
UMask=0077
# Compiling big lists on a slow machine takes many minutes.
TimeoutStartSec=1h
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ReadOnlyPaths=/proc/sys /sys
DevicePolicy=closed
LockPersonality=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM"""


def units(program: Path, interpreter: Path) -> dict[str, str]:
    """Each unit's name and text. `program` is the `turnout` command, which `interpreter` runs."""
    quoted = str(interpreter).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    mounts = f'RequiresMountsFor={program.parent} {SYSTEM_STATE} "{quoted}"'
    service = f"""\
# Replaced at each upgrade. Make changes with `systemctl edit turnout`.
[Unit]
Description=Turnout split-tunnelling router
Wants={GUARD} network.target
After={GUARD} network-pre.target
# So that it stops only after the programs that it protects.
Before=network.target
{mounts}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={program} run
ExecReload={program} reload
Restart=always
RestartSec=1
KillMode=mixed
# SIGTERM opens a kill switch that is `on`, unless the machine is shutting down. Neither a restart
# nor a hung start may send it.
RestartKillSignal=SIGUSR1
TimeoutStartFailureMode=kill
LimitNOFILE=524288
CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE
# These let app rules see other users' processes and programs.
CapabilityBoundingSet=CAP_SYS_PTRACE CAP_DAC_READ_SEARCH
# These run the engines as another user, and read each user's files with that user's rights.
CapabilityBoundingSet=CAP_SETUID CAP_SETGID CAP_KILL CAP_SETPCAP
# These open the reports of what starts what, and are given up before the configuration is read.
CapabilityBoundingSet=CAP_PERFMON CAP_SYS_ADMIN
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
ReadWritePaths={SYSTEM_CONFIG.parent} /proc/sys/net
# For the key of an encrypted configuration, so that other services' credentials stay read-only.
ConfigurationDirectory={OWN_KEY_FOLDER}
ConfigurationDirectoryMode=0700
# Other WireGuard links keep their sockets there too.
RuntimeDirectory=wireguard
RuntimeDirectoryPreserve=yes
DeviceAllow=/dev/net/tun rw
PrivateTmp=yes
{_SANDBOX}
SystemCallFilter=perf_event_open fanotify_init fanotify_mark
# A Go engine that cannot read the page size works it out with this call.
SystemCallFilter=mincore

[Install]
WantedBy=multi-user.target
"""
    guard = f"""\
# Replaced at each upgrade. {SERVICE} pulls it in.
[Unit]
Description=Turnout kill switch, while the machine boots and shuts down
DefaultDependencies=no
Wants=network-pre.target
Conflicts=shutdown.target
Before=network-pre.target shutdown.target
# The stock nftables service flushes every table, both as it starts and as it stops.
After=nftables.service systemd-remount-fs.service
{mounts}

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={program} service guard
ExecStop={program} service guard --stopping
CapabilityBoundingSet=CAP_NET_ADMIN
RestrictAddressFamilies=AF_UNIX AF_NETLINK
{_SANDBOX}
"""
    return {SERVICE: service, GUARD: guard}


def user_unit(program: list[str], options: list[str], variables: dict[str, str]) -> str:
    """The text of a user's own unit. It has no sandbox, which would hide their other programs."""
    command = " ".join(map(_quoted, program))
    environment = " ".join(_quoted(f"{name}={value}") for name, value in variables.items())
    return f"""\
# Replaced by `turnout service install`. Make changes with `systemctl --user edit turnout`.
[Unit]
Description=Turnout split-tunnelling router (proxy ports)
StartLimitIntervalSec=0

[Service]
Type=notify
# The colon keeps a $ in a path as it is.
ExecStart=:{command} run {" ".join(map(_quoted, options))}
ExecReload=:{command} reload
Environment={environment}
Restart=on-failure
RestartSec=2
RestartKillSignal=SIGUSR1
KillMode=mixed
TimeoutStartSec=1h
UMask=0077
NoNewPrivileges=yes

[Install]
WantedBy=default.target
"""


def _quoted(word: str) -> str:
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", word)
    return '"{}"'.format(escaped.replace("%", "%%"))


def is_running() -> bool:
    return SYSTEMD_FOLDER.is_dir()


def systemctl(*arguments: str) -> str:
    """Waits for as long as it takes: systemd has a time limit for each job."""
    return commands.output_of("systemctl", *arguments, seconds=None)
