"""Turns the snapshot and the machine's state into the firewall policy and the sysctls."""

from collections.abc import Collection

from turnout.config.model import Config
from turnout.core.protocols import Exit
from turnout.firewall import sysctl_linux
from turnout.firewall.journal import Journal
from turnout.firewall.nft_text import is_link_name
from turnout.firewall.policy import Guests, Policy, Steering
from turnout.gateway.policy import Planner
from turnout.router.snapshot import Snapshot
from turnout.tun.survey_linux import Survey


def plan(
    planner: Planner,
    snapshot: Snapshot,
    survey: Survey,
    steering: Steering,
    exits: Collection[Exit],
    journal: Journal,
) -> Policy:
    on_link = tuple(network for link in survey.links for network in link.networks)
    guests = _guests(snapshot.config, survey, journal)
    return planner.policy(snapshot, on_link, steering, guests, exits)


def settings_for(policy: Policy, survey: Survey) -> dict[str, str]:
    wanted = {sysctl_linux.ACCOUNTING: "1"}
    guests, steering = policy.guests, policy.steering
    if guests.lan and steering and steering.gateway:
        links = [link.name for link in survey.links if link.name != "lo"]
        links += [steering.tun, *(each.link for each in policy.exits)]
        one_armed = [link for link in guests.lan if link in guests.uplinks]
        ipv6 = any(":" in network for network in guests.lan_networks)
        wanted |= sysctl_linux.forwarding(links, one_armed, ipv6)
    return wanted


def _guests(config: Config, survey: Survey, journal: Journal) -> Guests:
    lan, containers = config.gateway.lan, config.gateway.containers
    bridges = [
        link
        for link in survey.links
        if containers and link.kind == "bridge" and link.name not in survey.uplinks
    ]
    return Guests(
        lan=lan,
        bridges=containers,
        uplinks=tuple(filter(is_link_name, survey.uplinks)),
        lan_networks=tuple(n for link in survey.links if link.name in lan for n in link.networks),
        bridge_networks=tuple(network for link in bridges for network in link.networks),
        sealed=sysctl_linux.unforwarded_versions(journal) if lan else (),
    )
