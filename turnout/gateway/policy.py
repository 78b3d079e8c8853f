"""Turns the snapshot and the machine's networks into the firewall policy."""

from collections.abc import Collection

from turnout.core.protocols import Exit
from turnout.firewall.policy import Guests, Policy, Range, Steering
from turnout.gateway.bypass import direct_ranges, private_ranges
from turnout.router.snapshot import Snapshot


class Planner:
    """Remembers the address ranges, which take a while with a country's worth of networks."""

    def __init__(self) -> None:
        self._direct: tuple[object, tuple[Range, ...]] = None, ()
        self._direct_now: tuple[object, tuple[Range, ...]] = None, ()
        self._private: tuple[object, tuple[Range, ...]] = None, ()

    def policy(
        self,
        snapshot: Snapshot,
        on_link: tuple[str, ...],
        steering: Steering,
        guests: Guests,
        exits: Collection[Exit],
    ) -> Policy:
        # The guard outlives the daemon, and so this time of day and this network.
        config, now, snapshot = snapshot.config, snapshot, snapshot.lasting
        # A pause is left to the steering, since it depends on a flow's source.
        overrides = snapshot.overrides | {"paused": None}
        if self._direct[0] != (key := (snapshot.classifier, config.kill_switch, overrides)):
            # Equal ranges keep their identity, so that later comparisons cost nothing.
            old, new = self._direct[1], direct_ranges(snapshot)
            self._direct = key, old if new == old else new
        if now is snapshot:
            self._direct_now = self._direct
        elif self._direct_now[0] != (key := (now.classifier, config.kill_switch, overrides)):
            self._direct_now = key, direct_ranges(now)
        if self._private[0] != (snapshot.classifier, on_link):
            self._private = (snapshot.classifier, on_link), private_ranges(snapshot, on_link)
        return Policy(
            steering=steering,
            kill_switch=config.kill_switch != "off",
            guests=guests,
            exits=tuple(exits),
            direct=self._direct[1],
            direct_now=None if now is snapshot else self._direct_now[1],
            private=self._private[1],
            sniffed_ports=None if config.gateway.sniff == "all" else config.gateway.sniff,
        )
