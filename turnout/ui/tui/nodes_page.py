"""The servers that the tunnel can lead to."""

import os
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.config.edits import Edit, RemoveNode, UseNode
from turnout.control import routes
from turnout.control.messages import NodeStatus, NodeTest, NodeTestRequest, Outline
from turnout.core.errors import BadInput
from turnout.nodes.interface import is_link
from turnout.ui.cli import output
from turnout.ui.cli.node_sources import parse_node_text, read_node
from turnout.ui.tui import text
from turnout.ui.tui.dialogs import Confirm, Field, Form
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session, on_thread
from turnout.ui.tui.text import ERROR, FAINT, GOOD, lines, plain
from turnout.ui.tui.widgets import Column, Table, key

_COLUMNS = (
    Column("NAME", 12, share=1),
    Column("", 8),
    Column("SERVER", 22, share=3),
    Column("STATE", 13),
    Column("TEST", 8, right=True),
)


class NodesPage(Page[Outline]):
    LABEL = "Nodes"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "use", "select", "Make this node the one that the VPN uses"),
        key("a", "add", "add", "Add a share link, a subscription or a WireGuard file"),
        key("t", "test", "test", "Measure the latency through this node"),
        key("T", "test(True)", "test all", "Measure it through every node"),
        key("x,delete", "remove", "remove", "Remove this node"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._states: dict[str, NodeStatus] = {}
        self._tests: dict[str, NodeTest] = {}
        self._detail = Static(classes="detail")
        self.table = Table[str](_COLUMNS, self._cells, str, self._draw_detail)

    def compose(self) -> ComposeResult:
        yield from (self.table, self._detail)

    def fetch(self) -> Outline:
        return self.backend.read(routes.OUTLINE, routes.Nothing())

    def draw(self) -> None:
        live = self.session.live
        self._states = {node.name: node for node in live.status.nodes} if live else {}
        if self.data is None:
            self.table.show([], self.absence)
        else:
            empty = plain("No nodes yet. Press a, and paste the link from your provider.", FAINT)
            self.table.show(list(self.data.nodes), empty)

    def action_use(self) -> None:
        if name := self.table.current:
            self.edit(lambda: [UseNode(name)])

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
        if name := self.table.current:
            detail = "Its link is deleted from the configuration."
            remove = lambda: self.edit(lambda: [RemoveNode(name)])  # noqa: E731
            await self.app.push_screen(Confirm(f"Remove node {name}?", detail, remove))

    def action_test(self, every: bool = False) -> None:
        async def test(request: NodeTestRequest) -> None:
            results = await on_thread(lambda: self.backend.read(routes.TEST_NODES, request))
            self._tests |= {each.name: each for each in results}
            self.draw()
            working = sum(each.ok for each in results)
            said = f"Tested {output.count(len(results), 'node')}: {working} working."
            self.session.say(plain(said, GOOD if working == len(results) else ERROR))

        if name := self.table.current:
            self.session.say(plain(f"Testing {'every node' if every else name}…", FAINT))
            self.session.start(lambda: test(NodeTestRequest([] if every else [name])))

    def _cells(self, name: str) -> list[Text]:
        outline, node, test = self.data, self._states.get(name), self._tests.get(name)
        is_selected = outline is not None and outline.selected == name
        result = plain("-", FAINT)
        if test:
            result = (
                plain(output.latency(test.latency_ms or 0)) if test.ok else plain("failed", ERROR)
            )
        return [
            plain(name, "bold" if is_selected else ""),
            plain("selected" if is_selected else "", GOOD),
            plain(outline.nodes.get(name, "") if outline else ""),
            text.node_health(node) if node else plain("-", FAINT),
            result,
        ]

    def _draw_detail(self) -> None:
        rows = []
        if self.data and (name := self.table.current):
            node, test = self._states.get(name), self._tests.get(name)
            member = f", using {node.member}" if node and node.member else ""
            rows.append(plain(f"{name}: {self.data.nodes[name]}{member}", FAINT))
            if problem := (node and node.problem) or (test and test.problem):
                rows.append(plain(f"✕ {problem}", ERROR))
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
