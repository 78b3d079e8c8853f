"""Works out what each outbound tag of a foreign configuration leads to.

An outbound is rewritten as a share link or a wg-quick file, whose usual reader then validates it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from turnout.config.edits import AddGroup, AddNode
from turnout.config.model import Pick
from turnout.config.node_edits import node_of
from turnout.convert.importing.fields import joined, shown, text
from turnout.convert.importing.filters import Filter
from turnout.convert.importing.findings import Findings, Remark, check_url
from turnout.core.addresses import show_endpoint
from turnout.core.durations import parse_duration, show_duration
from turnout.core.verdict import BLOCK, DIRECT
from turnout.nodes.link_syntax import parse_host, parse_port

MAX_NESTING = 32

EVERYTHING = "0.0.0.0/0,::/0"


@dataclass(frozen=True, slots=True)
class Server:
    place: str
    node: AddNode
    through: str = ""  # a tag


@dataclass(frozen=True, slots=True)
class Choice:
    place: str
    members: list[str]  # tags
    pick: Pick
    chosen: str = ""  # a tag; else a manual choice starts on its first member
    every: str = ""  # seconds, or a length of time
    url: str = ""
    tolerance: str = ""  # milliseconds
    filter: Filter = field(default_factory=Filter)  # for the subscriptions among the members


class Outbounds:
    """Readers declare outbounds in any order, and each is added once what it names has been."""

    def __init__(self, found: Findings) -> None:
        self._found = found
        self.actions: dict[str, str] = {}
        self.servers: dict[str, Server] = {}
        self.choices: dict[str, Choice] = {}
        self.lost: dict[str, Remark] = {}  # an error only if traffic would go there now
        self.internal: set[str] = set()  # the tool's own DNS server or API
        self._open: list[str] = []
        # Groups that block for want of a usable member, and the losses that left them so.
        self._emptied: dict[str, list[Remark]] = {}

    def add_server(self, tag: str, server: Server) -> None:
        try:
            node_of(replace(server.node, name="node"))
        except ValueError as error:
            raise ValueError(re.sub("^node node[:,] ", "", str(error))) from None
        self.servers[tag] = server

    def interface(self, name: str, place: str) -> str:
        """The tag of the way out by that interface."""
        self.add_server(tag := f"interface:{name}", Server(place, AddNode("", tag)))
        return tag

    def action(self, tag: str, place: str) -> str:
        """Whatever cannot be carried over blocks, since it must not go direct."""
        if action := self.usable(tag):
            for name in choices_from(self._found, action):
                self._found.unsupported += self._emptied.get(name, [])
            return action
        if tag in self.lost:
            self._found.unsupported.append(self.lost[tag])
        self._found.refuse(place, f"nothing usable is named {shown(tag)}; skipping blocks it")
        return BLOCK

    def usable(self, tag: str) -> str | None:
        if tag in self.actions or tag in self.lost:
            return self.actions.get(tag)
        if (entry := self.servers.get(tag) or self.choices.get(tag)) is None:
            return None
        if tag in self._open or len(self._open) >= MAX_NESTING:
            self._found.refuse(entry.place, "holds itself or is nested too deeply")
            return None
        self._open.append(tag)
        try:
            is_server = isinstance(entry, Server)
            self.actions[tag] = self._node(tag) if is_server else self._group(tag)
        except ValueError as error:
            self.lost[tag] = Remark(entry.place, str(error))
        self._open.pop()
        return self.actions.get(tag)

    def download_route(self, tag: str, place: str) -> str | None:
        """The `via` of a download, or None for the route that the rules give."""
        if not tag:
            return None
        if (action := self.usable(tag)) not in (None, BLOCK):
            return action
        self._found.note(place, f"is downloaded as the rules say, since {shown(tag)} is unusable")
        return None

    def settle(self, default: str, place: str) -> None:
        """Adds every outbound, and sets the default."""
        found = self._found
        for tag in [*self.servers, *self.choices]:
            self.usable(tag)
        found.default = self.action(default, place)
        is_emptied = self._emptied.keys() & choices_from(found, found.default)
        found.is_default_lost = default not in self.actions or bool(is_emptied)

    def note_losses(self) -> None:
        """They are errors if no node or subscription is left."""
        if not self._found.nodes and not self._found.subscriptions:
            self._found.unsupported += self.lost.values()
        refused = set(self._found.unsupported)
        for remark in self.lost.values():
            if remark not in refused:
                self._found.note(remark.place, f"left out: {remark.reason}")

    def _node(self, tag: str) -> str:
        server = self.servers[tag]
        via = self.usable(server.through) if server.through else DIRECT
        if via in (None, BLOCK):
            raise ValueError(f"it is reached through {shown(server.through)}, which is unusable")
        return self._found.add_node(tag, replace(server.node, via=None if via == DIRECT else via))

    def _group(self, tag: str) -> str:
        found, choice = self._found, self.choices[tag]
        members, pick = self._members(tag, choice), choice.pick
        if pick != "manual":
            members = self._tunnelled(members, choice.place)
        if not members:
            found.note(choice.place, "has no usable member, so it blocks its traffic")
            name = found.add_group(tag, AddGroup("", [BLOCK], "manual"))
            self._emptied[name] = self._losses(choice)
            return name
        if pick == "manual":
            group = self._with_checks(
                self._with_choice(AddGroup("", members, pick), choice), choice
            )
        elif choices_from(found, members[0])[-1] in (DIRECT, BLOCK):
            group = AddGroup("", members, "manual")
        else:
            group = self._with_checks(AddGroup("", members, pick), choice)
        if found.subscriptions.keys() & members:
            group = self._with_filter(group, choice.filter)
        name = found.add_group(tag, group)
        if group.selected == BLOCK and BLOCK not in members:
            self._emptied[name] = self._losses(choice)
        return name

    def _losses(self, choice: Choice) -> list[Remark]:
        losses = [self.lost[tag] for tag in choice.members if tag in self.lost]
        inner = (self._emptied.get(self.actions.get(tag, ""), []) for tag in choice.members)
        return list(dict.fromkeys(losses + [remark for each in inner for remark in each]))

    def _members(self, tag: str, choice: Choice) -> list[str]:
        members = []
        for member in choice.members:
            if self._is_reached_through(member, tag):
                self._found.note(choice.place, f"leaves out {shown(member)}, which goes through it")
            elif action := self.usable(member):
                members.append(action)
            elif member not in self.lost and member not in self._open:
                self._found.note(choice.place, f"leaves out {shown(member)}, which is not defined")
        return list(dict.fromkeys(members))

    def _is_reached_through(self, member: str, group: str) -> bool:
        seen = set()
        while (server := self.servers.get(member)) and member not in seen:
            seen.add(member)
            member = server.through
        pending = [member] if seen else []
        while pending and group not in pending:
            if (tag := pending.pop()) not in seen and tag in self.choices:
                seen.add(tag)
                pending += self.choices[tag].members
        return bool(pending)

    def _tunnelled(self, members: list[str], place: str) -> list[str]:
        """An automatic group must not turn to direct by itself. One that can only is manual."""
        members = [each for each in members if each not in self._emptied]
        ends = [each for each in members if choices_from(self._found, each)[-1] in (DIRECT, BLOCK)]
        if ends == members:
            return ends[:1]
        for each in ends:
            self._found.note(place, f"leaves out {each}: only a person may choose direct or block")
        return [each for each in members if each not in ends]

    def _with_choice(self, group: AddGroup, choice: Choice) -> AddGroup:
        """In place of a choice that is lost, it starts on a tunnel or else blocks."""
        found, wanted = self._found, choice.chosen or choice.members[0]
        if (action := self.actions.get(wanted)) is None or action not in group.nodes:
            ways = (each for each in group.nodes if choices_from(found, each)[-1] != DIRECT)
            action = next(ways, BLOCK)
            found.note(choice.place, f"starts on {action} in place of {shown(wanted)}")
        members = [*dict.fromkeys([*group.nodes, action])]
        is_plain = action == members[0] or action in found.subscriptions
        return replace(group, nodes=members, selected=None if is_plain else action)

    def _with_checks(self, group: AddGroup, choice: Choice) -> AddGroup:
        with self._found.aside(f"{choice.place}: interval"):
            group = replace(group, every=interval_of(choice.every))
        if choice.url:
            with self._found.aside(f"{choice.place}: url"):
                check_url(choice.url)
                group = replace(group, url=choice.url.strip())
        if choice.tolerance and choice.pick == "fastest":
            with self._found.aside(f"{choice.place}: tolerance"):
                if not re.fullmatch("[0-9]{1,5}", choice.tolerance):
                    raise ValueError("it is no number of milliseconds")
                group = replace(group, tolerance=f"{int(choice.tolerance)}ms")
        return group

    def _with_filter(self, group: AddGroup, wanted: Filter) -> AddGroup:
        """The file's own nodes are members whatever their new names, which the patterns see too."""
        found, match = self._found, wanted.match
        wrapped = {
            name: found.add_group(f"{name}-alone", AddGroup("", [name], "manual"))
            for name in group.nodes
            if name in found.nodes and wanted.excludes(name)
        }
        members = [wrapped.get(name, name) for name in group.nodes]
        if own := [name for name in members if name in found.nodes and not wanted.wants(name)]:
            match = f"{match}|^(?:{'|'.join(name.replace('.', '[.]') for name in own)})$"
        selected = group.selected and wrapped.get(group.selected, group.selected)
        return replace(group, nodes=members, selected=selected, match=match, exclude=wanted.exclude)


def choices_from(found: Findings, action: str) -> list[str]:
    """The action, and what it leads to through manual groups."""
    chain = [action]
    while (group := found.groups.get(chain[-1])) and group.pick == "manual":
        chain.append(group.selected or group.nodes[0])
    return chain


def interval_of(written: str) -> str | None:
    """From seconds or a length of time. None for none."""
    if written in ("", "0"):
        return None
    return show_duration(parse_duration(f"{written}s" if written.isdecimal() else written))


def server_endpoint(host: object, port: object) -> str:
    return show_endpoint(parse_host(text(host).strip("[]")), parse_port(text(port)))


def wg_quick(interface: Mapping[str, object], peers: Iterable[Mapping[str, object]]) -> str:
    lines = []
    for heading, section in [("Interface", interface), *(("Peer", peer) for peer in peers)]:
        lines.append(f"[{heading}]")
        lines += [f"{key} = {joined(value)}" for key, value in section.items() if value]
    if not all(line.isprintable() for line in lines):
        raise ValueError("a WireGuard setting holds a control character")
    return "\n".join(lines) + "\n"
