"""The service's units, and systemctl."""

from pathlib import Path

from turnout.config.paths import SYSTEM_CONFIG, SYSTEM_STATE
from turnout.system import commands
from turnout.system.layout import GUARD, PROGRAM, SERVICE

SYSTEMCTL_SECONDS = 180
SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_SANDBOX = f"""\
Environment=TURNOUT_CONFIG={SYSTEM_CONFIG} TURNOUT_STATE={SYSTEM_STATE}
Environment=PATH={SERVICE_PATH}
StateDirectory={SYSTEM_STATE.name}
StateDirectoryMode=0700
UMask=0077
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


def units(interpreter: Path) -> dict[str, str]:
    """Each unit's name and text."""
    quoted = str(interpreter).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    mounts = f'RequiresMountsFor={PROGRAM.parent} {SYSTEM_STATE} "{quoted}"'
    service = f"""\
# Written by `turnout service install`. Make changes with `systemctl edit turnout`.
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
ExecStart={PROGRAM} run
ExecReload=/bin/kill -HUP $MAINPID
Restart=always
RestartSec=1
KillMode=mixed
# SIGTERM opens a kill switch that is `on`. Neither a restart nor a hung start may send it.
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
# Other WireGuard links keep their sockets there too.
RuntimeDirectory=wireguard
RuntimeDirectoryPreserve=yes
DeviceAllow=/dev/net/tun rw
PrivateTmp=yes
{_SANDBOX}
SystemCallFilter=perf_event_open fanotify_init fanotify_mark

[Install]
WantedBy=multi-user.target
"""
    guard = f"""\
# Written by `turnout service install`. {SERVICE} pulls it in.
[Unit]
Description=Turnout kill switch, from boot until the daemon runs
DefaultDependencies=no
Wants=network-pre.target
Before=network-pre.target
# The stock nftables configuration flushes every table as it loads.
After=nftables.service systemd-remount-fs.service
{mounts}

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={PROGRAM} service guard
TimeoutStartSec=60
CapabilityBoundingSet=CAP_NET_ADMIN
RestrictAddressFamilies=AF_UNIX AF_NETLINK
{_SANDBOX}
"""
    return {SERVICE: service, GUARD: guard}


def is_running() -> bool:
    return Path("/run/systemd/system").is_dir()


def systemctl(*arguments: str) -> str:
    return commands.output_of("systemctl", *arguments, seconds=SYSTEMCTL_SECONDS)
