"""Turns what a user gives for a node, be it a link, a file or pasted text, into an edit."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from turnout.core.errors import BadInput
from turnout.core.terminal import is_terminal
from turnout.core.text import decode_text
from turnout.ui.cli.invocation import read_bytes

if TYPE_CHECKING:
    from turnout.config.edits import AddNode, AddSubscription


def read_node(name: str, source: str) -> "AddNode | AddSubscription":
    from turnout.nodes.interface import is_link
    from turnout.nodes.subscription import MAX_BYTES

    if is_link(source):
        return _from_link(name, source.strip())
    if source == "-" and is_terminal(sys.stdin):
        return _from_link(name, typer.prompt("Link (not shown)", hide_input=True, err=True).strip())
    origin = "stdin" if source == "-" else source
    if len(data := _read_source(source, MAX_BYTES)) > MAX_BYTES:
        raise BadInput(f"{origin}: a file of nodes may have {MAX_BYTES >> 20} MiB")
    return parse_node_text(name, decode_text(data, "replace"), origin)


def parse_node_text(name: str, text: str, origin: str) -> "AddNode | AddSubscription":
    from turnout.config.edits import AddNode, AddSubscription
    from turnout.config.members import read_links
    from turnout.config.node_files import decode_node_file, parse_node_file
    from turnout.nodes.interface import is_link
    from turnout.nodes.wireguard import looks_like_wg_quick

    if looks_like_wg_quick(text):
        parse_node_file(decode_node_file(text.encode(), Path(origin)), Path(origin))
        return AddNode(name, wg_quick=text)
    lines = enumerate(map(str.strip, re.split("\r\n?|\n", text)), 1)
    found = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not found:
        raise BadInput(f"{origin}: holds no link")
    number, link = found[0]
    if len(found) == 1 and is_link(link) and not link.startswith(("{", "[")):
        if "\ufffd" in link:
            raise BadInput(f"{origin}: not UTF-8 text")
        return _from_link(name, link, f"{origin}:{number}: ")
    try:
        read_links(text.encode())
    except ValueError as error:
        raise BadInput(f"{origin}: {error}") from None
    return AddSubscription(name, contents=text)


def _from_link(name: str, link: str, place: str = "") -> "AddNode | AddSubscription":
    from turnout.config.edits import AddNode, AddSubscription
    from turnout.nodes.link_syntax import LinkError
    from turnout.nodes.links import parse_link
    from turnout.nodes.subscription import is_subscription_url
    from turnout.upstream.engine.installed import lacking_engine

    if is_subscription_url(link):
        return AddSubscription(name, link)
    try:
        node = parse_link(link)
    except LinkError as error:
        raise BadInput(f"{place}{error}") from None
    if reason := lacking_engine(node):
        raise BadInput(f"{place}no engine here can carry this node: {reason}")
    return AddNode(name, link)


def _read_source(source: str, limit: int) -> bytes:
    try:
        return read_bytes(source, limit)
    except OSError as error:
        # A link that lost its scheme still holds its secret.
        looks_like_link = "@" in source or len(source.rpartition("/")[2]) > 32
        shown = "the last argument" if looks_like_link else source
        raise BadInput(
            f"{shown} is neither a link (such as vless://...) nor a readable file: {error.strerror}"
        ) from None
