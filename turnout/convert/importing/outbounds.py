"""Works out what each outbound tag of a foreign configuration leads to.

An outbound is rewritten as a share link or a wg-quick file, whose usual reader then validates it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

from turnout.config.model import Pick
from turnout.convert.importing.fields import joined, shown, text
from turnout.convert.importing.findings import Findings
from turnout.core.addresses import show_endpoint
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL
from turnout.nodes.link_syntax import parse_host, parse_port

MAX_NESTING = 32

CHAINED = "a node cannot be reached through another"
EVERYTHING = "0.0.0.0/0,::/0"


@dataclass(frozen=True, slots=True)
class Choice:
    place: str
    members: list[str]  # tags; a manual choice has its current one first
    pick: Pick | Literal["manual"]


class Outbounds:
    def __init__(self, found: Findings) -> None:
        self._found = found
        self.actions: dict[str, str] = {}
        self.choices: dict[str, Choice] = {}
        self.internal: set[str] = set()  # the tool's own DNS server or API
        self._open: list[str] = []

    def action(self, tag: str, place: str) -> str:
        """Whatever cannot be carried over blocks, since it must not go direct."""
        if tag in self.choices and tag not in self.actions:
            if tag in self._open or len(self._open) >= MAX_NESTING:
                self._found.refuse(place, f"{shown(tag)} holds itself or is nested too deeply")
                return BLOCK
            self._open.append(tag)
            self.actions[tag] = self._choose(tag, self.choices[tag])
            self._open.pop()
        if tag not in self.actions:
            self._found.refuse(place, f"nothing usable is named {shown(tag)}; skipping blocks it")
        return self.actions.get(tag, BLOCK)

    def settle(self, default: str, place: str) -> None:
        """Sets the default, and makes one manual choice Turnout's own selection."""
        for tag, choice in self.choices.items():
            self.action(tag, choice.place)
        manual = [
            tag
            for tag, choice in self.choices.items()
            if choice.pick == "manual" and self.actions[tag] not in (DIRECT, BLOCK)
        ]
        followed = self._follow(default)
        main = next((tag for tag in reversed(followed) if tag in manual), None)
        if main is None and self.action(default, place) in (DIRECT, BLOCK) and manual:
            main = manual[0]
        self._found.selected = None if main is None else self.actions[main]
        for tag, choice in self.choices.items():
            if main in self._follow(tag):
                self.actions[tag] = TUNNEL
            elif choice.pick == "manual":
                now = self.actions[tag]
                self._found.note(choice.place, f"rules for {shown(tag)} keep its choice, {now}")
        self._found.default = self.action(default, place)

    def _follow(self, tag: str) -> list[str]:
        """The tag, and those that it leads to through manual choices."""
        chain = [tag]
        while (choice := self.choices.get(chain[-1])) and choice.pick == "manual":
            if not choice.members or choice.members[0] in chain:
                break
            chain.append(choice.members[0])
        return chain

    def _choose(self, tag: str, choice: Choice) -> str:
        found, members = self._found, []
        if choice.pick == "manual" and choice.members:
            return self.action(choice.members[0], choice.place)
        for member in choice.members:
            action = self.action(member, choice.place)
            if action == DIRECT:
                found.refuse(choice.place, "a group never goes direct; skipping leaves that out")
            elif action in found.groups:
                found.note(choice.place, f"takes the nodes of {action} in place of that group")
                members += found.groups[action].nodes
            elif action != BLOCK:
                members.append(action)
        if not members or choice.pick == "manual":
            found.refuse(choice.place, "has no usable node; skipping blocks its traffic")
            return BLOCK
        return found.add_group(tag, list(dict.fromkeys(members)), choice.pick)


def server_endpoint(host: object, port: object) -> str:
    return show_endpoint(parse_host(text(host).strip("[]")), parse_port(text(port)))


def share_link(
    scheme: str, secrets: Iterable[object], server: str, options: Mapping[str, object]
) -> str:
    user = ":".join(quote(text(secret), safe="") for secret in secrets).removesuffix(":")
    query = "&".join(
        f"{key}={quote(joined(value), safe='')}" for key, value in options.items() if value
    )
    return f"{scheme}://{user}{'@' * bool(user)}{server}{'?' * bool(query)}{query}"


def wg_quick(interface: Mapping[str, object], peers: Iterable[Mapping[str, object]]) -> str:
    lines = []
    for heading, section in [("Interface", interface), *(("Peer", peer) for peer in peers)]:
        lines.append(f"[{heading}]")
        lines += [f"{key} = {joined(value)}" for key, value in section.items() if value]
    if not all(line.isprintable() for line in lines):
        raise ValueError("a WireGuard setting holds a control character")
    return "\n".join(lines) + "\n"
