"""Puts the daemon's state into the API's messages."""

import os
from collections.abc import Callable

from turnout import __version__
from turnout.config.group_reports import describe_group
from turnout.control.messages import Listener, NodeStatus, Status
from turnout.daemon.overrides import Overrides
from turnout.daemon.runtime import Parts


def status_of(
    parts: Parts,
    overrides: Overrides,
    started: float,
    warnings: list[str],
    failing: Callable[[str], str | None],
) -> Status:
    config = parts.router.snapshot.config
    listeners = [
        Listener("socks" if kind == "socks" else "http", address, port, ["tcp"])
        for kind, address, port in parts.proxy.listeners
    ]
    if parts.dns_port.endpoint:
        listeners.append(Listener("dns", *parts.dns_port.endpoint, ["udp", "tcp"]))
    descriptions = {name: node.describe() for name, node in config.nodes.items()}
    descriptions |= {name: describe_group(config, name) for name in config.groups}
    return Status(
        version=__version__,
        pid=os.getpid(),
        started=started,
        config=str(config.path),
        revision=config.revision,
        profile=config.profile,
        enabled=config.active.enabled,
        mode=config.active.mode,
        rules=len(config.active.rules),
        selected=config.selected,
        nodes=[
            NodeStatus(
                name=name,
                description=description,
                selected=name == config.selected,
                up=(problem := parts.groups.problem(name) or failing(name)) is None,
                problem=problem,
                tried=not parts.upstreams.is_untried(name),
                member=(member := parts.groups.pick(name)),
                latency_ms=parts.prober.latencies_ms.get(member or name),
            )
            for name, description in descriptions.items()
        ],
        listeners=listeners,
        gateway=config.gateway.enabled,
        kill_switch=config.kill_switch,
        flows=parts.router.table.counts(),
        warnings=warnings,
        paused_until=overrides.pause.wall if overrides.pause else None,
        reverts_at=overrides.trial.wall if overrides.trial else None,
    )
