"""Turns the file into a `Config`, or refuses it whole with every problem found."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from turnout.config import chains, groups, node_files, settings
from turnout.config.devices import read_devices
from turnout.config.errors import ConfigError
from turnout.config.lists import read_geodata, read_lists
from turnout.config.members import with_members
from turnout.config.model import Config, KillSwitch
from turnout.config.networks import read_networks
from turnout.config.profiles import (
    BUILT_IN_ACTIONS,
    DEFAULT_PROFILE,
    Scope,
    read_presets,
    read_profile,
    read_profiles,
)
from turnout.config.reader import (
    FALSE_WORDS,
    TRUE_WORDS,
    Entries,
    Reader,
    boolean,
    suggestion,
    version_number,
    whole_number,
)
from turnout.config.revision import revision_of
from turnout.config.source import read_source
from turnout.config.subscriptions import read_subscriptions
from turnout.config.tree import Value, parse_tree, show_key
from turnout.nodes.interface import is_link
from turnout.nodes.link_syntax import LinkError, WithdrawnLink
from turnout.nodes.links import parse_link
from turnout.nodes.model import Node, Withdrawn
from turnout.nodes.wireguard import WireGuard

VERSION = 1

_KEYS = (
    *("version", "proxy", "dns", "control", "web", "gateway", "kill_switch", "nodes", "groups"),
    *("selected", "server", "lists", "geosite", "geoip", "split_tunnel", "profiles", "profile"),
    *("presets", "history", "subscriptions", "probe", "asn", "devices", "networks"),
)
_NODE_NAME = re.compile(r"\w[\w.-]{0,63}")
_PLAIN_PATH = re.compile(r"[\w ./~\\-]{1,200}\.conf")


def load_config(path: Path) -> Config:
    return parse_config(read_source(path).text, path)


def parse_config(text: str, path: Path) -> Config:
    text = text.removeprefix("\ufeff")
    return config_from_tree(parse_tree(text, path), path, revision_of(text))


def config_from_tree(
    root: Value,
    path: Path,
    revision: str,
    unsaved: Mapping[str, Node] | None = None,
    unsaved_links: Mapping[str, bytes] | None = None,
) -> Config:
    """The last two hold the nodes and the files of links yet to be written, by file name."""
    _refuse_newer(root, path)
    reader = Reader(path)
    top = reader.section(root, "the configuration", _KEYS)
    reader.scalar(top.get("version"), "version", _version, VERSION)
    lists = reader.mapping(top.get("lists"), "lists")
    links = reader.mapping(top.get("nodes"), "nodes")
    node_keys = {name: chains.node_keys(reader, name, value) for name, value in links.items()}
    nodes = _read_nodes(reader, node_keys, unsaved or {})
    grouped = reader.mapping(top.get("groups"), "groups")
    subscribed = reader.mapping(top.get("subscriptions"), "subscriptions")
    _check_names(reader, grouped | subscribed)
    groups.check_names(reader, links, grouped, subscribed)
    names = groups.RouteNames([*links, *grouped], subscribed)
    devices = read_devices(reader, top.get("devices"))
    networks = read_networks(reader, top.get("networks"))
    scope = Scope(names, devices=devices, networks=networks, lists=lists)
    profiles = read_profiles(reader, top.get("profiles"), scope)
    active = _read_reference(reader, top, "profile", "profile", [DEFAULT_PROFILE, *profiles])
    config = Config(
        path=path.absolute(),
        revision=revision,
        proxy=settings.read_proxy(reader, top.get("proxy")),
        dns=settings.read_dns(reader, top.get("dns"), lists),
        control=settings.read_control(reader, top.get("control")),
        web=settings.read_web(reader, top.get("web")),
        gateway=settings.read_gateway(reader, top.get("gateway")),
        chosen_kill_switch=reader.scalar(top.get("kill_switch"), "kill_switch", _kill_switch, None),
        nodes=nodes,
        vias=chains.read_vias(reader, node_keys, names),
        groups=groups.read_groups(reader, grouped, names),
        subscriptions=read_subscriptions(reader, subscribed, names, unsaved_links or {}),
        probe=reader.scalar(top.get("probe"), "probe", groups.web_url, None),
        selected=_read_selected(reader, top, names, nodes, subscribed),
        lists=read_lists(reader, lists, scope.nodes),
        geosite=read_geodata(reader, top, "geosite", scope.nodes),
        geoip=read_geodata(reader, top, "geoip", scope.nodes),
        asn=read_geodata(reader, top, "asn", scope.nodes),
        split_tunnel=read_profile(reader, top.get("split_tunnel"), "split_tunnel", scope),
        profiles=profiles,
        profile=None if active == DEFAULT_PROFILE else active,
        presets=read_presets(reader, top.get("presets")),
        devices=devices,
        networks=networks,
        history=reader.scalar(top.get("history"), "history", boolean, True),
    )
    settings.check_ports(reader, root, config.proxy, config.dns, config.web)
    if reader.problems:
        raise ConfigError.listing(reader.problems)
    config = with_members(config) if subscribed else groups.with_groups_spelled_out(config)
    chains.check_chains(reader, config, links)
    if reader.problems:
        raise ConfigError.listing(reader.problems)
    return config


def check_node_name(name: str) -> None:
    if name.lower() in BUILT_IN_ACTIONS:
        raise ValueError(f"'{name}' is reserved for an action: give the node another name")
    if not _NODE_NAME.fullmatch(name):
        raise ValueError(
            f"{show_key(name)} cannot name a node: use up to 64 letters, digits, '.', '_' and '-'"
        )


def parse_node(name: str, link: str, is_stored: bool = False) -> Node:
    """Raises a ValueError that holds no part of the link."""
    try:
        return parse_link(link.strip())
    except LinkError as error:
        if is_stored and isinstance(error, WithdrawnLink):
            return Withdrawn(link=link.strip(), reason=str(error))
        raise ValueError(f"node {name}: {error}") from None


def read_node(name: str, written: str, config: Path) -> Node:
    """A link, or the path of a wg-quick file. Raises ConfigError for what that file holds."""
    if is_link(written):
        return parse_node(name, written, is_stored=True)
    reason = "not a path"
    if written.strip() and written.isprintable():
        try:
            return node_files.read_node_file(node_files.locate(written, config))
        except OSError as error:
            reason = error.strerror or reason
    # A link that lost its scheme still holds its secret.
    shown = f" {written}" if _PLAIN_PATH.fullmatch(written) else ""
    raise ValueError(
        f"node {name} needs a link such as vless://... or a wg-quick file;"
        f" cannot read the file{shown}: {reason}"
    )


def _refuse_newer(root: Value, path: Path) -> None:
    """Comes first and alone: a newer file's unknown keys are no mistake of the user's."""
    value = root.data.get("version") if isinstance(root.data, dict) else None
    if value and (version_number(value) or 0) > VERSION:
        cause = (
            f"version {value.data} is newer than this Turnout reads ({VERSION}): upgrade Turnout"
        )
        raise ConfigError.at(path, value.line, cause)


def _version(text: str) -> int:
    if whole_number(text.removesuffix(".0")) != VERSION:
        raise ValueError(f"must be {VERSION}")
    return VERSION


def _kill_switch(text: str) -> KillSwitch:
    word = text.strip().lower()
    if word == "lockdown":
        return "lockdown"
    if word not in TRUE_WORDS | FALSE_WORDS:
        raise ValueError("must be off, on or lockdown")
    return "on" if word in TRUE_WORDS else "off"


def _read_nodes(
    reader: Reader, entries: Mapping[str, Entries], unsaved: Mapping[str, Node]
) -> dict[str, Node]:
    nodes = {}
    for name, keys in entries.items():
        link = reader.scalar(keys.get("link"), f"the link of node {show_key(name)}", str, None)
        if link is not None:
            try:
                check_node_name(name)
                nodes[name] = unsaved.get(link) or read_node(name, link, reader.path)
            except ConfigError as error:
                reader.problems += error.problems
            except ValueError as error:
                reader.note(keys["link"].key_line, str(error))
    return nodes


def _check_names(reader: Reader, entries: Entries) -> None:
    for name, value in entries.items():
        try:
            check_node_name(name)
        except ValueError as error:
            reader.note(value.key_line, str(error))


def _read_selected(
    reader: Reader,
    top: Entries,
    names: Collection[str],
    nodes: Mapping[str, Node],
    subscriptions: Collection[str],
) -> str | None:
    server = reader.section(top.get("server"), "server", ["last_used"])
    last_used = reader.scalar(server.get("last_used"), "server.last_used", str, None)
    full = (
        n for n, node in nodes.items() if not isinstance(node, WireGuard) or node.is_full_tunnel()
    )
    fallback = (
        last_used if last_used in names else next(iter([*full, *subscriptions, *names]), None)
    )
    return _read_reference(reader, top, "selected", "node", names) or fallback


def _read_reference(
    reader: Reader, top: Entries, key: str, kind: str, names: Collection[str]
) -> str | None:
    name = reader.scalar(top.get(key), key, str, None)
    if name is not None and name not in names:
        reader.note(top[key].line, f"{key}: {no_such(kind, name, names)}")
    return name


def no_such(kind: str, name: str, names: Collection[str]) -> str:
    return f"there is no {kind} named {show_key(name)}{suggestion(name, names)}"
