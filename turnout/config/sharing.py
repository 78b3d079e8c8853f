"""One profile as a file of its own, to take to another machine.

Its keys can hold only rules and the contents of nodes, so it names no file to read or write, no
program to run and no address to listen on.
"""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from turnout.config import node_files
from turnout.config.chains import node_keys
from turnout.config.document import Data, block_lines
from turnout.config.editor import NAME_FORM, is_name
from turnout.config.edits import AddNode, ProfileContents
from turnout.config.errors import ConfigError
from turnout.config.model import Profile
from turnout.config.node_edits import node_of
from turnout.config.profiles import (
    BUILT_IN_ACTIONS,
    PROFILE_KEYS,
    Scope,
    contents_of,
    read_profile,
    spelled,
)
from turnout.config.reader import Entries, Reader, version_number
from turnout.config.source import read_source
from turnout.config.tree import Value, parse_tree, show_key
from turnout.core.errors import BadInput
from turnout.core.grammar import parse_rule
from turnout.core.rules import Rule, default_action
from turnout.core.verdict import DIRECT
from turnout.nodes.interface import is_link
from turnout.storage.private import read_private

VERSION = 1
_VERSION_KEY = "turnout_profile"
_NODE_KEYS = ("link", "wg_quick", "via")


@dataclass(frozen=True, slots=True)
class SharedProfile:
    name: str | None
    contents: ProfileContents
    nodes: list[AddNode]  # those to add
    left_out: list[str]  # the nodes that the file holds, but that were not asked for


def actions_of(contents: ProfileContents) -> list[str]:
    """Every action that the profile can take."""
    found = [default_action(contents.mode if contents.enabled else "exclusive")]
    for each in (contents, *contents.engines.values()):
        found += [parse_rule(text).action_in(each.mode) for text in each.rules]
        found += filter(None, (parse_rule(text).action for _, text in each.off))
    return list(dict.fromkeys(found))


def nodes_needed(contents: ProfileContents) -> list[str]:
    return [action for action in actions_of(contents) if action not in BUILT_IN_ACTIONS]


def node_secrets(config: Path, names: list[str]) -> dict[str, Data]:
    """The link or wg-quick text of each node, and of those that it is reached through."""
    root = parse_tree(read_source(config).text, config)
    reader = Reader(config)
    links = reader.mapping(reader.mapping(root, "the configuration").get("nodes"), "nodes")
    secrets: dict[str, Data] = {}
    pending = names[::-1]
    while pending:
        if (name := pending.pop()) not in links:
            cause = f"--with-nodes cannot export {name}: it is a group, or from a subscription"
            raise ConfigError.at(config, None, cause)
        keys = node_keys(reader, name, links[name])
        written = str(keys["link"].data)
        entry: dict[str, Data] = {"link": written}
        if not is_link(written):
            path = node_files.locate(written, config)
            entry = {"wg_quick": node_files.decode_node_file(read_private(path), path)}
        if (via := reader.scalar(keys.get("via"), "via", str, DIRECT)).lower() != DIRECT:
            entry["via"] = via
            pending.append(via)
        secrets[name] = written if list(entry) == ["link"] else entry
    return secrets


def export_data(name: str, contents: ProfileContents, nodes: dict[str, Data]) -> dict[str, Data]:
    data: dict[str, Data] = {_VERSION_KEY: VERSION, "name": name, **spelled(contents)}
    return data | {"nodes": nodes} if nodes else data


def export_text(data: dict[str, Data]) -> str:
    lines = ["# A Turnout profile. Add it with: turnout profile import FILE"]
    if "nodes" in data:
        lines.append("# It holds the passwords and keys of nodes: keep it private.")
    return "\n".join([*lines, *block_lines(data, 0), ""])


def parse_shared(
    text: str,
    path: Path,
    here: Scope,
    renames: Mapping[str, str],
    with_nodes: bool,
    name: str | None = None,
) -> SharedProfile:
    """Refuses it whole, with every problem found. `renames` maps its actions to those `here`."""
    root, reader = parse_tree(text, path), Reader(path)
    _check_version(root, path)
    top = reader.section(root, "a profile's file", (_VERSION_KEY, "name", *PROFILE_KEYS, "nodes"))
    name = name or reader.scalar(top.get("name"), "name", _name, None)
    offered = _read_nodes(reader, reader.mapping(top.get("nodes"), "nodes"))
    nodes = [
        AddNode(
            renames.get(node.name, node.name),
            node.link,
            node.wg_quick,
            node.via and renames.get(node.via, node.via),
        )
        for node in offered
        if with_nodes and renames.get(node.name) not in (*here.nodes, *BUILT_IN_ACTIONS)
    ]
    body = replace(root, data={key: top[key] for key in PROFILE_KEYS if key in top})
    profile = read_profile(reader, body, "profile", replace(here, any_action=True))
    lists = (profile, *profile.engines.values())
    if any(each.ends or each.expired or any(off.end for off in each.off) for each in lists):
        reader.note(_first_end(body) or 1, "a shared profile cannot hold a rule with `until`")
    known = {*BUILT_IN_ACTIONS, *here.nodes, *(node.name for node in nodes)}
    needed = _first_lines(profile)
    held = [node.name for node in offered]
    for action, line in needed.items():
        if (own := renames.get(action, action)) not in known:
            choices = ", ".join([*BUILT_IN_ACTIONS, *here.nodes])
            add = "take it from the file with --with-nodes" if action in held else "add it"
            cause = f"the rules need the node {show_key(own)}, which is not here: {add}"
            reader.note(line, f"{cause}, or use --map {action}=NEW, where NEW is one of {choices}")
    if reader.problems:
        raise ConfigError.listing(reader.problems)
    if unused := [old for old in renames if old not in needed and old not in held]:
        raise BadInput(f"--map: no rule in {path} names {show_key(unused[0])} as its action")
    return SharedProfile(
        name, contents_of(_renamed(profile, renames)), nodes, [] if with_nodes else held
    )


def _name(text: str) -> str:
    if not is_name(name := unicodedata.normalize("NFC", text.strip())):
        raise ValueError(f"must be {NAME_FORM}; --as NAME gives it another")
    return name


def _check_version(root: Value, path: Path) -> None:
    """Comes first and alone: the unknown keys of another kind of file would only mislead."""
    value = root.data.get(_VERSION_KEY) if isinstance(root.data, dict) else None
    if value is None:
        cause = f"this is not an exported profile: it has no `{_VERSION_KEY}: {VERSION}` line"
        raise ConfigError.at(path, root.line, cause)
    version = version_number(value)
    if version != VERSION:
        cause = f"{_VERSION_KEY} must be {VERSION}"
        if version:
            cause = f"version {version} is newer than this Turnout reads ({VERSION}): upgrade it"
        raise ConfigError.at(path, value.line, cause)


def _read_nodes(reader: Reader, entries: Entries) -> list[AddNode]:
    nodes = []
    for name, value in entries.items():
        label = f"node {show_key(name)}"
        if isinstance(value.data, dict):
            keys = reader.section(value, label, _NODE_KEYS)
            link, wg_quick, via = (
                reader.scalar(keys.get(key), f"{label}: {key}", str, None) for key in _NODE_KEYS
            )
            node = AddNode(name, link or "", wg_quick, via)
        else:
            node = AddNode(name, reader.scalar(value, label, str, ""))
        try:
            node_of(node)
        except ValueError as error:
            reader.note(value.key_line, str(error))
        nodes.append(node)
    return nodes


def _first_end(value: Value) -> int | None:
    if isinstance(value.data, str):
        return value.line if value.key and value.key.data == "until" else None
    children = value.data.values() if isinstance(value.data, dict) else value.data
    return next(filter(None, map(_first_end, children)), None)


def _first_lines(profile: Profile) -> dict[str, int]:
    """Where each action is first named."""
    lines: dict[str, int] = {}
    for each in (profile, *profile.engines.values()):
        off = ((entry.rule, entry.line) for entry in each.off)
        for rule, line in (*zip(each.rules, each.lines, strict=True), *off):
            if rule.action is not None:
                lines.setdefault(rule.action, line)
    return lines


def _renamed(profile: Profile, renames: Mapping[str, str]) -> Profile:
    def rename(rule: Rule) -> Rule:
        return replace(rule, action=rule.action and renames.get(rule.action, rule.action))

    engines = {name: _renamed(engine, renames) for name, engine in profile.engines.items()}
    off = tuple(replace(each, rule=rename(each.rule)) for each in profile.off)
    return replace(profile, rules=tuple(map(rename, profile.rules)), engines=engines, off=off)
