"""Turns the snapshot and the machine's state into the firewall policy and the sysctls."""

from collections.abc import Collection

from turnout.config.model import Config
from turnout.core.protocols import Exit
from turnout.firewall import sysctl_linux
from turnout.firewall.nft_text import is_link_name
from turnout.firewall.policy import Guests, Policy, Range, Steering
from turnout.router.bypass import direct_ranges, private_ranges
from turnout.router.snapshot import Snapshot
from turnout.tun.survey_linux import Survey


class Planner:
    """Remembers the address ranges, which take a while with a country's worth of networks."""

    def __init__(self) -> None:
        self._direct: tuple[object, tuple[Range, ...]] = None, ()
        self._private: tuple[object, tuple[Range, ...]] = None, ()

    def policy(
        self, snapshot: Snapshot, survey: Survey, steering: Steering, exits: Collection[Exit]
    ) -> Policy:
        config = snapshot.config
        on_link = tuple(network for link in survey.links for network in link.networks)
        if self._direct[0] != (key := (snapshot.classifier, config.kill_switch, snapshot.pins)):
            # Equal ranges keep their identity, so that later comparisons cost nothing.
            old, new = self._direct[1], direct_ranges(snapshot)
            self._direct = key, old if new == old else new
        if self._private[0] != (snapshot.classifier, on_link):
            self._private = (snapshot.classifier, on_link), private_ranges(snapshot, on_link)
        return Policy(
            steering=steering,
            kill_switch=config.kill_switch != "off",
            guests=_guests(config, survey),
            exits=tuple(exits),
            direct=self._direct[1],
            private=self._private[1],
        )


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


def _guests(config: Config, survey: Survey) -> Guests:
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
        sealed=bool(lan) and not sysctl_linux.forwards_everything(),
    )
