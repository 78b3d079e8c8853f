"""The pieces that nftables scripts are made of. Outside text is checked here, and only here."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import ip_network

from turnout.core import marks
from turnout.firewall.policy import Range

FAMILIES = (("ip", "4"), ("ip6", "6"))
PACKET_MARK = f"meta mark & {marks.MASK:#x}"
FLOW_MARK = f"ct mark & {marks.MASK:#x}"
OWNED = "flags owner;"  # such a table lasts as long as the socket that made it
BARE_SYN = "tcp flags & (syn | ack) == syn"
_ADDRESS = re.compile(r"[0-9a-f:.]{2,45}")
_LINK_NAME = re.compile(r"[A-Za-z0-9_.@+:=-]{1,15}")


@dataclass
class Table:
    """A table whose chains and sets are always the same, so that an update only refills them."""

    name: str
    flags: str = ""
    sets: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # definition, elements
    chains: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # hook, rules

    def chain(self, name: str, *rules: str, hook: str = "") -> None:
        self.chains[name] = hook, [rule for rule in rules if rule]

    def ranges(self, name: str, ranges: Collection[Range]) -> None:
        for version, elements in _range_elements(tuple(ranges)).items():
            self.sets[name + version] = f"type ipv{version}_addr; flags interval;", elements

    def networks(self, name: str, networks: Iterable[str]) -> None:
        parsed = {ip_network(network) for network in networks}
        widest = [n for n in parsed if not any(n != m and n[0] in m and n[-1] in m for m in parsed)]
        self.ranges(name, sorted((str(network[0]), str(network[-1])) for network in widest))

    def script(self, previous: "Table | None") -> str:
        """Refills the table in place: swapping in new chains would not be atomic across hooks."""
        lines = [f"table inet {self.name} {{", self.flags]
        lines += [f"set {name} {{ {text} }}" for name, (text, _) in self.sets.items()]
        lines += [f"chain {name} {{ {hook} }}" for name, (hook, _) in self.chains.items()]
        lines.append("}")
        if self.flags == OWNED:  # nobody else can add a chain, and the queue's must stay
            lines += [f"flush chain inet {self.name} {name}" for name in self.chains]
        else:
            lines.append(f"flush table inet {self.name}")
        for name, (text, elements) in self.sets.items():
            is_unchanged = previous is not None and previous.sets.get(name) == (text, elements)
            if is_unchanged or "flags dynamic" in text:  # packets fill those, for flows still open
                continue
            lines.append(f"flush set inet {self.name} {name}")
            if elements:
                lines.append(f"add element inet {self.name} {name} {listed(elements)}")
        for name, (_, rules) in self.chains.items():
            lines += [f"add rule inet {self.name} {name} {rule}" for rule in rules]
        return "\n".join(lines) + "\n"


@lru_cache(4)  # both tables hold the same ranges, and most changes leave them alone
def _range_elements(ranges: tuple[Range, ...]) -> dict[str, list[str]]:
    return {
        version: [
            address(first) if first == last else f"{address(first)}-{address(last)}"
            for first, last in ranges
            if (":" in first) == (version == "6")
        ]
        for _, version in FAMILIES
    }


def ends_type(version: str) -> str:
    """The type of a flow's two addresses and ports."""
    return " . ".join([f"ipv{version}_addr", "inet_service"] * 2)


def listed(items: Iterable[object]) -> str:
    return "{ " + ", ".join(map(str, items)) + " }"


def any_mark(*values: int) -> str:
    return listed(f"{value:#x}" for value in values)


def mark_map(targets: Mapping[int, str]) -> str:
    return "vmap " + listed(f"{value:#x} : {target}" for value, target in targets.items())


def set_packet_mark(value: int) -> str:
    return f"meta mark set meta mark & {~marks.MASK & 0xFFFFFFFF:#x} | {value:#x}"


def set_flow_mark(value: int) -> str:
    return f"ct mark set ct mark & {~marks.MASK & 0xFFFFFFFF:#x} | {value:#x}"


def is_link_name(name: str) -> bool:
    return _LINK_NAME.fullmatch(name) is not None


def link(name: str) -> str:
    if not is_link_name(name):
        raise ValueError(f"{name!r} cannot be used as a link's name")
    return f'"{name}"'


def address(text: str) -> str:
    if _ADDRESS.fullmatch(text) is None:
        raise ValueError(f"{text!r} is not an address")
    return text


def each_family(template: str) -> list[str]:
    """The rule for IPv4 and for IPv6: `IP` stands for the protocol, and `#` for a set's suffix."""
    return [template.replace("IP", ip).replace("#", version) for ip, version in FAMILIES]
