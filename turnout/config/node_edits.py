"""Adding, selecting and removing nodes."""

from collections.abc import Iterable
from contextlib import suppress

from turnout.config import edits, group_edits, node_files, settings, summary
from turnout.config.document import Data
from turnout.config.draft import Draft
from turnout.config.errors import ConfigError
from turnout.config.groups import RouteNames
from turnout.config.loader import check_node_name, no_such, parse_node, read_node
from turnout.config.members import members_path, read_links, usable_entries
from turnout.config.own_ports import OWN_PORT, OwnPorts
from turnout.config.reader import Reader
from turnout.config.references import references
from turnout.config.rule_edits import refuse_if_used
from turnout.config.subscriptions import read_subscriptions
from turnout.core.errors import BadInput
from turnout.nodes.model import Node
from turnout.nodes.wireguard import WgQuickError, parse_wg_quick

_KINDS = ("node", "group", "subscription")


def add(draft: Draft, edit: edits.AddNode) -> None:
    name, written, via = edit.name, edit.link.strip(), edit.via or None
    try:
        node = node_of(edit)
    except ValueError as error:
        raise draft.refusal(str(error)) from None
    if via is None and _own_ports(draft).holds_node(node):
        raise draft.refusal(f"node {name}: {OWN_PORT}; if another program has it, change `proxy`")
    old, old_via = _link_of(draft, name), draft.text_at(["nodes", name, "via"])
    if old is None:
        if edit.wg_quick is not None:
            written = node_files.new_copy_name()
            draft.unsaved[written] = node
            draft.new_files[node_files.locate(written, draft.path)] = edit.wg_quick
        draft.set(["nodes", name], {"link": written, "via": via} if via else written)
    elif old_via != via or (
        old != written and (edit.wg_quick is None or _existing(draft, name, old) != node)
    ):
        cause = f"there is already a node named {name}: remove it first, or pick another name"
        raise draft.refusal(cause, draft.entries(["nodes"])[name].key_line)
    what = f"Node {name} is already there" if old else f"Added node {name}, {node.describe()}"
    draft.report(f"{what}, through {via}" if via else what, summary.tunnel_route)


def add_group(draft: Draft, edit: edits.AddGroup) -> None:
    data: dict[str, Data] = {"nodes": [*edit.nodes], "pick": edit.pick}
    data |= {key: value for key in group_edits.OPTIONS if (value := getattr(edit, key))}
    _add_entry(draft, "groups", edit.name, data)
    what = f"Added group {edit.name}, {edit.pick} of {', '.join(edit.nodes)}"
    draft.report(what, summary.tunnel_route)


def add_subscription(draft: Draft, edit: edits.AddSubscription) -> None:
    url = edit.url.strip()
    optional = ("every", "via", "user_agent", "headers", "match", "exclude", "device_id")
    data: dict[str, Data] = {key: value for key in optional if (value := getattr(edit, key))}
    if edit.contents is not None:
        written = node_files.new_copy_name(is_links=True)
        draft.unsaved_links[written] = edit.contents.encode(errors="replace")
        try:
            read_links(draft.unsaved_links[written])
        except ValueError as error:
            raise draft.refusal(f"the links for {edit.name} cannot be used: {error}") from None
        draft.new_files[node_files.locate(written, draft.path)] = edit.contents
        data = {"path": written, **data}
    if not data and draft.text_at(["subscriptions", edit.name]) == url:
        draft.report(f"Subscription {edit.name} is already there", summary.tunnel_route)
        return
    if url and data:
        data = {"url": url, **data}
    _add_entry(draft, "subscriptions", edit.name, data or url)
    draft.report(f"Added subscription {edit.name}", summary.tunnel_route)


def _add_entry(draft: Draft, section: str, name: str, data: Data) -> None:
    try:
        check_node_name(name)
    except ValueError as error:
        raise draft.refusal(str(error)) from None
    if old := draft.entries([section]).get(name):
        cause = f"{section} already has {name}: remove it first, or pick another name"
        raise draft.refusal(cause, old.key_line)
    draft.set([section, name], data)


def node_of(edit: edits.AddNode) -> Node:
    """Raises a ValueError that holds no secret."""
    check_node_name(edit.name)
    if edit.wg_quick is None:
        return parse_node(edit.name, edit.link)
    if edit.link.strip():
        raise ValueError(f"node {edit.name} needs a link or a wg-quick file, not both")
    try:
        return parse_wg_quick(edit.wg_quick)
    except WgQuickError as error:
        raise ValueError(f"node {edit.name}, line {error.line} of its file: {error}") from None


def refuse_listeners(wanted: Iterable[edits.Edit]) -> None:
    """For edits that come by the API: only the file may say where the daemon listens."""
    for edit in wanted:
        if isinstance(edit, edits.AddNode) and edit.wg_quick is not None:
            with suppress(WgQuickError):  # the edit itself reports that
                if parse_wg_quick(edit.wg_quick).listen_port:
                    raise BadInput(
                        "a running daemon does not take a WireGuard file that chooses its own"
                        " ListenPort. Remove that line, or name the file under `nodes` in the"
                        " configuration and run `turnout reload`"
                    )


def use(draft: Draft, name: str) -> None:
    known = [*draft.route_names(), *_members(draft, name.partition(".")[0])]
    if name not in known:
        raise draft.refusal(no_such("node", name, known))
    draft.set(["selected"], name)
    draft.report(f"Selected {name}", summary.tunnel_route)


def remove(draft: Draft, name: str) -> None:
    """A node, a group or a subscription."""
    kind = next((kind for kind in _KINDS if name in draft.entries([f"{kind}s"])), None)
    if kind is None:
        if name in draft.route_names():
            raise draft.refusal(f"{name} comes from a subscription, which can only go as a whole")
        raise draft.refusal(no_such("node", name, draft.route_names()))
    going = RouteNames([name], [name] if kind == "subscription" else [])
    for group, value in draft.entries(["groups"]).items():
        listed = value.data.get("nodes") if isinstance(value.data, dict) else value
        if any(member in going for member in Reader(draft.path).each(listed, "nodes", str)):
            cause = f"{kind} {name} is used by the group {group}: change that first"
            raise draft.refusal(cause, value.key_line)
    for node, value in draft.entries(["nodes"]).items():
        if node != name and draft.text_at(["nodes", node, "via"]) in going:
            cause = f"the node {node} is reached through {kind} {name}: change that first"
            raise draft.refusal(cause, value.key_line)
    refuse_if_used(draft, f"{kind} {name}", lambda rule: rule.action in going, "change")
    written = _link_of(draft, name) or _path_of(draft, name)
    if kind == "subscription" and (url := _url_of(draft, name)):
        draft.unused_files.append(members_path(name, url))
    draft.document.delete([f"{kind}s", name])
    others = (each.written for each in references(draft.document))
    if node_files.is_copy(written) and not any(other.endswith(written) for other in others):
        draft.unused_files.append(node_files.locate(written, draft.path))
    if draft.text_at(["selected"]) in going:
        draft.document.set(["selected"], None)
    draft.report(f"Removed {kind} {name}", summary.tunnel_route)


def _own_ports(draft: Draft) -> OwnPorts:
    reader, get = Reader(draft.path), draft.document.get  # the loader reports their problems
    return OwnPorts(
        settings.read_proxy(reader, get(["proxy"])),
        settings.read_dns(reader, get(["dns"]), draft.entries(["lists"])),
    )


def _link_of(draft: Draft, node: str) -> str | None:
    return draft.text_at(["nodes", node]) or draft.text_at(["nodes", node, "link"])


def _existing(draft: Draft, name: str, written: str) -> Node | None:
    try:
        return draft.unsaved.get(written) or read_node(name, written, draft.path)
    except (ValueError, ConfigError):
        return None


def _url_of(draft: Draft, subscription: str) -> str:
    keys = ["subscriptions", subscription]
    return (draft.text_at(keys) or draft.text_at([*keys, "url"]) or "").strip()


def _path_of(draft: Draft, subscription: str) -> str:
    return draft.text_at(["subscriptions", subscription, "path"]) or ""


def _members(draft: Draft, subscription: str) -> list[str]:
    entry = {k: value for k, value in draft.entries(["subscriptions"]).items() if k == subscription}
    read = read_subscriptions(Reader(draft.path), entry, draft.route_names(), draft.unsaved_links)
    entries = usable_entries(subscription, read[subscription], _own_ports(draft))[0] if read else {}
    return [f"{subscription}.{slug}" for slug in entries]
