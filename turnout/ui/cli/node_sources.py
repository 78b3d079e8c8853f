"""Turns what a user gives for a node, be it a link, a file or pasted text, into an edit."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from turnout.core.errors import BadInput
from turnout.ui.cli.invocation import read_bytes

if TYPE_CHECKING:
    from turnout.config.edits import AddNode, AddSubscription


def read_node(name: str, source: str) -> "AddNode | AddSubscription":
    from turnout.config.node_files import decode_node_file
    from turnout.nodes.interface import is_link
    from turnout.nodes.wireguard import MAX_FILE_BYTES

    if is_link(source):
        return _from_link(name, source.strip())
    if source == "-" and sys.stdin.isatty():
        return _from_link(name, typer.prompt("Link (not shown)", hide_input=True, err=True).strip())
    origin = "stdin" if source == "-" else source
    text = decode_node_file(_read_source(source, MAX_FILE_BYTES), Path(origin))
    return parse_node_text(name, text, origin)


def parse_node_text(name: str, text: str, origin: str) -> "AddNode | AddSubscription":
    from turnout.config.edits import AddNode
    from turnout.config.node_files import parse_node_file
    from turnout.nodes.wireguard import looks_like_wg_quick

    if looks_like_wg_quick(text):
        parse_node_file(text, Path(origin))
        return AddNode(name, wg_quick=text)
    place, link = _only_line(origin, text)
    return _from_link(name, link, place)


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


def _only_line(origin: str, text: str) -> tuple[str, str]:
    """The place and text of the one line that is neither blank nor a comment."""
    lines = [line.strip() for line in text.split("\n")]
    found = [(n, line) for n, line in enumerate(lines, 1) if line and not line.startswith("#")]
    if not found:
        raise BadInput(f"{origin}: holds no link")
    if any("\ufffd" in line for _, line in found):
        raise BadInput(f"{origin}: not UTF-8 text")
    if len(found) > 1:
        raise BadInput(f"{origin}:{found[1][0]}: expected one share link and nothing else")
    number, link = found[0]
    return f"{origin}:{number}: ", link
