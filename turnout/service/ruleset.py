"""Reads another firewall's nftables rules, as JSON, to tell what they do to a kind of packet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

MAX_JUMPS = 16  # the kernel's own limit
MAX_STEPS = 100_000
_NO_EFFECT = {"counter", "log", "comment", "mangle"}

# What is known of a packet, by nftables' key: iifname, oifname, mark, state, status, and `fib`
# if there is no route back through its link. A test of anything else counts as failed.
Packet = Mapping[str, Any]


class ChainName(NamedTuple):
    family: str
    table: str
    name: str

    def __str__(self) -> str:
        return " ".join(self)


@dataclass
class Chain:
    hook: str | None
    policy: str | None
    rules: list[list[dict[str, Any]]] = field(default_factory=list)


class Ruleset:
    def __init__(self, items: list[dict[str, Any]]) -> None:
        self.chains: dict[ChainName, Chain] = {}
        self._steps = 0
        for item in items:
            if chain := item.get("chain"):
                name = ChainName(chain["family"], chain["table"], chain["name"])
                self.chains[name] = Chain(chain.get("hook"), chain.get("policy"))
            elif rule := item.get("rule"):
                name = ChainName(rule["family"], rule["table"], rule["chain"])
                self.chains[name].rules.append([each for each in rule["expr"] if each])

    def dropping(self, hook: str, *packets: Packet) -> Iterator[ChainName]:
        """The chains on `hook` that drop one of the packets."""
        for name, chain in self.chains.items():
            self._steps = 0
            verdicts = (self._walk(name, packet, 0) or chain.policy for packet in packets)
            if chain.hook == hook and "drop" in verdicts:
                yield name

    def marks_set(self) -> Iterator[tuple[ChainName, int]]:
        """Each constant that a rule writes into a packet's or a connection's mark."""
        for name, chain in self.chains.items():
            for statement in (each for rule in chain.rules for each in rule):
                if (mangle := statement.get("mangle")) and _key(mangle["key"]) == "mark":
                    yield from ((name, bits) for bits in _bits_set(mangle["value"]))

    def setting(self, what: str) -> Iterator[ChainName]:
        """The chains that give a connection a `zone` or a `helper`."""
        for name, chain in self.chains.items():
            for statement in (each for rule in chain.rules for each in rule):
                mangled = _key(statement["mangle"]["key"]) if "mangle" in statement else None
                if mangled == what or f"ct {what}" in statement:
                    yield name
                    break

    def _walk(self, name: ChainName, packet: Packet, depth: int) -> str | None:
        if depth > MAX_JUMPS or name not in self.chains:
            return None
        for rule in self.chains[name].rules:
            self._steps += 1
            if self._steps > MAX_STEPS:
                return None
            kind, body = _verdict(rule, packet)
            if kind in ("accept", "drop"):
                return kind
            if kind == "return":
                return None
            if kind in ("jump", "goto"):
                outcome = self._walk(name._replace(name=body["target"]), packet, depth + 1)
                if outcome or kind == "goto":
                    return outcome
        return None


def _verdict(rule: list[dict[str, Any]], packet: Packet) -> tuple[str | None, Any]:
    for statement in rule:
        if not isinstance(statement, dict):
            break
        kind, body = next(iter(statement.items()))
        if kind in _NO_EFFECT or (kind == "match" and _holds(body, packet)):
            continue
        if kind == "reject" or (kind == "xt" and body and body.get("name") == "REJECT"):
            return "drop", None
        if kind == "vmap" and isinstance(body["data"], dict):
            for value, verdict in body["data"].get("set", ()):
                if _holds({"op": "==", "left": body["key"], "right": value}, packet):
                    return _verdict([verdict], packet)
        return kind, body
    return None, None


def _holds(match: dict[str, Any], packet: Packet) -> bool:
    left, right, mask = match["left"], match["right"], -1
    if "&" in left:
        left, mask = left["&"][:2]
    key = _key(left)
    if key == "nfproto":  # either family may be in use
        return True
    if key is None or key not in packet or match["op"] not in ("==", "in", "!="):
        return False
    value = packet[key]
    if isinstance(value, int) and isinstance(mask, int):
        value &= mask
    options = right.get("set", ()) if isinstance(right, dict) else right
    found = any(
        fnmatchcase(value, each)
        if isinstance(each, str) and isinstance(value, str)
        else each == value
        for each in (options if isinstance(options, list | tuple) else [options])
    )
    return not found if match["op"] == "!=" else found


def _key(expression: dict[str, Any]) -> str | None:
    if fib := expression.get("fib"):
        return "fib" if {"saddr", "iif"} <= set(fib.get("flags", ())) else None
    key: str | None = (expression.get("meta") or expression.get("ct") or {}).get("key")
    return f"{key}name" if key in ("iif", "oif") else key


def _bits_set(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict):
        for operand in value.get("|") or value.get("^") or ():
            yield from _bits_set(operand)
