"""Rules in a form that every contender can express, and generated ones of realistic size."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

ACTIONS = ("direct", "tunnel", "block")
_GEOSITE_KINDS = {"keyword": 0, "regexp": 1, "suffix": 2, "full": 3}
_ENDINGS = ("com", "net", "org", "example")
_LETTERS = bytes(ord("a") + byte % 26 for byte in range(256))

Name = tuple[str, str]  # a kind, as in `turnout.core.rules.NameKind`, and a value


@dataclass(frozen=True)
class Rule:
    """Holds when each field that is set matches. It has names or networks, never both."""

    action: str
    names: Sequence[Name] = ()
    networks: Sequence[str] = ()
    ports: Sequence[tuple[int, int]] = ()
    transport: str = ""
    app: str = ""


def some_names(random: Random, count: int) -> list[str]:
    letters = random.randbytes(count * 14).translate(_LETTERS).decode()
    return [f"{letters[14 * n : 14 * n + 6 + n % 9]}.{_ENDINGS[n % 4]}" for n in range(count)]


def some_networks(random: Random, count: int) -> list[str]:
    """A quarter are IPv6. None holds an address of the benchmark's own network."""
    bits = random.getrandbits
    return [
        f"{11 + bits(6)}.{bits(8)}.{bits(8)}.0/24" if n % 4 else f"2001:db8:{bits(16):x}::/48"
        for n in range(count)
    ]


def some_rules(count: int) -> list[Rule]:
    """Seven in ten test a name and the rest a network. None matches the load."""
    random = Random(1)
    names, networks = some_names(random, count), some_networks(random, count)
    return [
        Rule(random.choice(ACTIONS), names=[("suffix", name)])
        if random.random() < 0.7
        else Rule(random.choice(ACTIONS), networks=[network])
        for name, network in zip(names, networks, strict=True)
    ]


def grouped(rules: Iterable[Rule]) -> list[Rule]:
    """One rule for all that differ only in their destination. Their order is lost."""
    groups: dict[tuple[Rule, bool, bool], Rule] = {}
    for rule in rules:
        key = replace(rule, names=(), networks=()), bool(rule.names), bool(rule.networks)
        group = groups.setdefault(key, replace(rule, names=[], networks=[]))
        group.names.extend(rule.names)
        group.networks.extend(rule.networks)
    return list(groups.values())


def write_geosite(path: Path, categories: Mapping[str, Iterable[Name]]) -> Path:
    def item(kind: str, value: str) -> bytes:
        return bytes([8, _GEOSITE_KINDS[kind]]) + _field(2, value.encode())

    return _write_dat(path, {c: [item(*name) for name in names] for c, names in categories.items()})


def write_geoip(path: Path, categories: Mapping[str, Iterable[str]]) -> Path:
    def item(network: str) -> bytes:
        address, _, length = network.partition("/")
        packed = socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)
        return _field(1, packed) + b"\x10" + _varint(int(length))

    return _write_dat(path, {code: map(item, networks) for code, networks in categories.items()})


def _write_dat(path: Path, categories: Mapping[str, Iterable[bytes]]) -> Path:
    with path.open("wb") as file:
        for code, items in categories.items():
            body = b"".join(_field(2, item) for item in items)
            file.write(_field(1, _field(1, code.upper().encode()) + body))
    return path


def _field(number: int, body: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(body)) + body


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
