"""The servers that the tunnel can lead to, and their groups."""

import os
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.config.edits import AddGroup, ChooseMember, Edit, EditGroup, RemoveNode, UseNode
from turnout.config.groups import parse_pick
from turnout.control import routes
from turnout.control.accounts import describe_account
from turnout.control.messages import NodeStatus, NodeTest, Outline
from turnout.core.errors import BadInput
from turnout.nodes.interface import is_link
from turnout.ui.cli import node_rows, output
from turnout.ui.cli.node_sources import parse_node_text, read_node
from turnout.ui.tui import text
from turnout.ui.tui.dialogs import Confirm, Field, Form, Search
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session, on_thread
from turnout.ui.tui.text import ERROR, FAINT, GOOD, lines, plain
from turnout.ui.tui.widgets import Column, Table, key

_COLUMNS = (
    Column("NAME", 16, share=3),
    Column("", 8),
    Column("SERVER", 18, share=3),
    Column("STATE", 13),
    Column("TEST", 8, right=True),
)


class NodesPage(Page[Outline]):
    LABEL = "Nodes"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "use", "select", "Make the VPN use this; in a manual group, choose it"),
        key("o,space", "open", "members", "Show this group's members"),
        key("escape", "back", "back", "Clear the filter, or leave the group"),
        key("slash", "search", "filter", "Show only rows with all these words"),
        key("s", "sort", "sort", "Sort as configured, by name or by latency"),
        key("a", "add", "add", "Add a share link, a subscription or a WireGuard file"),
        key("g", "group", "group", "Make a group"),
        key("e", "group(True)", "edit", "Change this group"),
        key("t", "test", "test", "Measure the latency through this node or group"),
        key("T", "test(True)", "test all", "Measure it through every row; again to stop"),
        key("x,delete", "remove", "remove", "Remove this node or group"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._states: dict[str, NodeStatus] = {}
        self._tests: dict[str, NodeTest] = {}
        self._opened: list[str] = []  # the groups that lead to the rows on the screen
        self._order = node_rows.ORDERS[0]
        self._test_run: object = None
        self._search = Search("filter by name, remark or server", self.leave_search)
        self._heading = Static()
        self._detail = Static(classes="detail")
        self.table = Table[str](_COLUMNS, self._cells, str, self._draw_detail)

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._search, self.table, self._detail)

    @property
    def _group(self) -> NodeStatus | None:
        return self._states.get(self._opened[-1]) if self._opened else None

    def fetch(self) -> Outline:
        return self.backend.read(routes.OUTLINE, routes.Nothing())

    def draw(self) -> None:
        if self.data is None:
            self.table.show([], self.absence)
            return
        live, words = self.session.live, self._search.words
        nodes = self._states = node_rows.known_nodes(self.data, live.status if live else None)
        self._opened = [name for name in self._opened if name in self.data.groups]
        self._heading.display = bool(self._opened)
        empty = "No nodes yet. Press a, and paste the link from your provider."
        if group := self._group:
            names, empty = group.members, "This group has no members."
            heading = f"{node_rows.label(group.name, nodes)}: {group.description}"
            self._heading.update(plain(heading, "bold"))
        else:
            names = sorted(nodes, key=lambda name: nodes[name].kind == "node")
        rows = node_rows.arranged(names, nodes, words, self._order)
        self.table.show(rows, plain("Nothing matches. Esc clears it." if words else empty, FAINT))

    def on_input_changed(self) -> None:
        self.draw()

    def action_search(self) -> None:
        self._search.open()

    def action_sort(self) -> None:
        orders = node_rows.ORDERS
        self._order = orders[(orders.index(self._order) + 1) % len(orders)]
        self.session.say(plain(f"Sorted by {self._order}.", FAINT))
        self.draw()

    def action_open(self) -> None:
        if self.data and (name := self.table.current) and name in self.data.groups:
            self._opened.append(name)
            self._search.action_drop()
            self.table.action_first()
            self.table.select(self._states[name].member)

    def action_back(self) -> None:
        if self._search.value or not self._opened:
            self._search.action_drop()
        else:
            left = self._opened.pop()
            self.draw()
            self.table.select(left)

    def action_use(self) -> None:
        if not (name := self.table.current):
            return
        if (group := self._group) is None:
            self.edit(lambda: [UseNode(name)])
        elif group.pick == "manual":
            self.edit(lambda: [ChooseMember(group.name, name)])
        else:
            self.session.say(plain(f"{group.name} picks by itself; only a manual group lets you."))

    async def action_group(self, is_edit: bool = False) -> None:
        name = (self.table.current or "") if is_edit else ""
        if self.data is None:
            return
        old = self.data.group_outlines.get(name)
        if is_edit and (old is None or name in self.data.subscriptions):
            self.session.say(plain("Move to a group to edit it.", FAINT))
            return

        async def save(name: str, members: str, pick: str, match: str, exclude: str) -> None:
            try:
                how = parse_pick(pick.strip())
            except ValueError as error:
                raise BadInput(f"The pick {error}") from None
            name, listed = name.strip(), members.replace(",", " ").split()
            edit: Edit = EditGroup(name, listed, how, match=match, exclude=exclude)
            if not is_edit:
                edit = AddGroup(name, listed, how, match=match or None, exclude=exclude or None)
            await self.apply(lambda: [edit])
            self.table.select(name)

        fields = {} if is_edit else {"Name": Field(hint="what rules will call it")}
        fields |= {
            "Members": Field(" ".join(old.listed) if old else "", "nodes, subscriptions, groups"),
            "Pick: fastest, failover, manual or balance": Field(old.pick if old else "fastest"),
            "Keep remarks that match": Field(old.match or "" if old else "", optional=True),
            "Leave out remarks that match": Field(old.exclude or "" if old else "", optional=True),
        }
        heading, work = (f"Edit {name}", partial(save, name)) if is_edit else ("Make a group", save)
        note = "A manual group may also hold direct and block."
        await self.app.push_screen(Form(heading, note, fields, work))

    async def action_add(self) -> None:
        async def add(source: str, name: str) -> None:
            edit = await on_thread(lambda: _new_node(name.strip(), source.strip()))
            await self.apply(lambda: [edit])
            self._tests.pop(name.strip(), None)
            self.table.select(name.strip())

        fields = {
            "Link, or a WireGuard file's text or path": Field(hint="vless://…", secret=True),
            "Name": Field(hint="what rules will call it, such as home"),
        }
        note = "A link holds a password, so it is not shown."
        await self.app.push_screen(Form("Add a node", note, fields, add))

    async def action_remove(self) -> None:
        if self._group:
            self.session.say(plain("To take a member out, go back and edit the group.", FAINT))
        elif name := self.table.current:
            detail = "It is deleted from the configuration."
            remove = lambda: self.edit(lambda: [RemoveNode(name)])  # noqa: E731
            await self.app.push_screen(Confirm(f"Remove node {name}?", detail, remove))

    def action_test(self, every: bool = False) -> None:
        if every and self._test_run:
            self._test_run = None
            self.session.say(plain("Stopping the test…", FAINT))
            return
        if self.data is None or not (name := self.table.current):
            return
        group = self._opened[-1] if self._opened else None
        if not every and name in self.data.groups:
            group = name
        batches = node_rows.batches_to_test(self.data, self.table.rows if every else [name], group)
        total = sum(len(batch.names) for batch in batches)
        mine = self._test_run = object()

        async def test() -> None:
            results: list[NodeTest] = []
            try:
                for batch in batches:
                    if self._test_run is not mine:
                        break
                    self.session.say(plain(f"Testing: {len(results)} of {total} done…", FAINT))
                    results += await on_thread(partial(self.backend.read, routes.TEST_NODES, batch))
                    self._tests |= {each.name: each for each in results}
                    self.draw()
            finally:
                if self._test_run is mine:
                    self._test_run = None
            working = sum(each.ok for each in results)
            said = f"Tested {output.count(len(results), 'node')}: {working} working."
            self.session.say(plain(said, GOOD if working == len(results) else ERROR))

        self.session.start(test)

    def _cells(self, name: str) -> list[Text]:
        nodes, group = self._states, self._group
        node, end = nodes.get(name), node_rows.end_of(name, nodes)
        is_used = group.member == name if group else bool(node and node.selected)
        mark = plain(("in use" if group else "selected") if is_used else "", GOOD)
        result = plain("-", FAINT)
        if test := self._tests.get(end):
            result = (
                plain(output.latency(test.latency_ms or 0)) if test.ok else plain("failed", ERROR)
            )
        if node is None:
            return [
                plain(name),
                mark,
                plain(node_rows.NO_VPN.get(name, "")),
                text.route(name),
                result,
            ]
        title, server = node.title or name, node.description
        if node.kind != "node":
            member = nodes.get(node.member or "")
            using = (member and member.title) or node.member
            title = f"▸ {title}"
            server = f"{node.pick} of {len(node.members)}" + (f": {using}" if using else "")
        is_known = self.session.live or end in node_rows.NO_VPN
        health = text.node_health(node) if is_known else plain("-", FAINT)
        return [plain(title, "bold" if is_used else ""), mark, plain(server), health, result]

    def _draw_detail(self) -> None:
        rows, live = [], self.session.live
        if node := self._states.get(self.table.current or ""):
            test = self._tests.get(node.name)
            member = f", using {node.member}" if node.member else ""
            rows.append(plain(f"{node.name}: {node.description}{member}", FAINT))
            if problem := node.problem or (test and test.problem):
                rows.append(plain(f"✕ {problem}", ERROR))
            for account in live.status.subscriptions if live else ():
                if account.name == node.name:
                    said = filter(None, [describe_account(account), *account.notices])
                    rows.append(plain("; ".join(said), text.WARNING if account.warnings else ""))
        self._detail.update(lines(rows), layout=False)


def _new_node(name: str, source: str) -> Edit:
    if "://" in name:
        raise BadInput("The name is a word of your choice; the link goes in the field above.")
    if "\n" in source or "\r" in source:
        return parse_node_text(name, source.replace("\r\n", "\n").replace("\r", "\n"), "pasted")
    if not is_link(source):
        source = os.path.abspath(os.path.expanduser(source))
        if not os.path.isfile(source):  # not repeated, since it may be part of a secret
            raise BadInput("That is neither a link, such as vless://…, nor a file.")
    return read_node(name, source)
