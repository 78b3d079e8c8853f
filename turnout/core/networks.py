"""The networks that the machine is attached to, and which named ones they are."""

from typing import Final

from msgspec import Struct

EVERYWHERE: Final = frozenset({"0.0.0.0/0", "::/0"})


class Uplink(Struct, frozen=True):
    """One default route."""

    link: str
    gateway: str | None = None  # None on a point-to-point link
    gateway_mac: str | None = None
    ssid: str | None = None


class KnownLink(Struct, frozen=True):
    """A link as it was when the network was identified."""

    index: int
    name: str
    networks: frozenset[str]  # what it leads to, other than by a default gateway with a MAC
    neighbours: frozenset[str] = frozenset()  # MACs; only for a link that has such a gateway


class Attachment(Struct, frozen=True):
    uplinks: tuple[Uplink, ...] = ()
    links: tuple[KnownLink, ...] = ()
    problem: str | None = None  # why the network is not identified


UNIDENTIFIED: Final = Attachment(problem="it has not been looked at yet")


class NamedNetwork(Struct, frozen=True):
    gateway_macs: tuple[str, ...] = ()  # any of them
    ssid: str | None = None

    def holds(self, attachment: Attachment) -> bool | None:
        """None while the network is not identified, and when only some uplinks are on it."""
        answers = {
            (not self.gateway_macs or uplink.gateway_mac in self.gateway_macs)
            and self.ssid in (None, uplink.ssid)
            for uplink in attachment.uplinks
        }
        return answers.pop() if len(answers) == 1 and not attachment.problem else None
