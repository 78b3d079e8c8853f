"""Replaces a configuration's secrets with placeholders, and puts them back after an edit.

A value is hidden unless its key is known to hold no secret, so a misspelt key hides more, not less.
Values are found even in a file that is not valid YAML. A secret goes back only as a whole value,
only where it is used as it was before, and only if it would be hidden there again. Otherwise an
editor could move it into a rule, or onto the end of a URL of their own, and read it there.

`accept_edit` is for someone who may use the daemon but cannot open the file. They see no secret.
They cannot name a file for the daemon to read, nor change where it listens or whom it admits. What
the file on disk or the running configuration says already is no change.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from turnout.config import node_files
from turnout.config.chains import ways
from turnout.config.document import Document
from turnout.config.errors import ConfigError, Problem
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.references import references
from turnout.config.tree import Value, line_at, parse_tree
from turnout.core.addresses import as_address
from turnout.nodes.model import HttpProxy, Node, SocksProxy, Ssh, Tls, Trojan, Vless, security_of

# The keys whose values are never secret, unless they hold a URL.
PLAIN_KEYS = frozenset(
    {
        "mixed_port",
        *("version", "address", "socks_port", "http_port", "allow", "port", "direct", "tunnel"),
        *(
            "ipv6",
            "canary",
            "strip_ech",
            "stand_ins",
            "enabled",
            "lan",
            "containers",
            "sniff",
            "offload",
            "strict",
        ),
        *("kill_switch", "selected", "last_used", "profile", "history", "mode", "rules", "pick"),
        *("match", "exclude", "tolerance", "title"),
        "user_agent",
        *("every", "via", "format", "path", "geosite", "geoip", "asn", "gateway"),
    }
)
# The keys under these are names that the user chose.
NAMED_SECTIONS = frozenset(
    {"devices", "networks", "nodes", "groups", "subscriptions", "lists", "profiles", "presets"}
)
KNOWN_KEYS = (
    PLAIN_KEYS
    | NAMED_SECTIONS
    | {
        "proxy",
        "users",
        "dns",
        "names",
        "hosts",
        "control",
        "web",
        "server",
        "split_tunnel",
        "probe",
        "gateway_mac",
        "ssid",
        "url",
        "link",
    }
)

_PROPERTIES = re.compile(r"(?:[&!]\S*+\s*+)*+")
_LEAD = re.compile(r"(?:\s|-(?!\S))*+")
_KEY = re.compile(r"""["']?([\w.*-]++)["']? ?:(?!\S)""")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"?' r"|'((?:[^']|'')*+)'?")
_PLAIN = re.compile(r"((?:\S|\s++(?=[^#]))++)")
_PLAIN_IN_BRACKETS = re.compile(r"((?:[^\s,\]}]|\s++(?=[^#,\]}]))++)")

_PLACEHOLDER = re.compile(r"<secret [\w.-]{1,700}>")
_COMMENT = "comment"
_OPEN_ROLE = "nodes"  # a link is never reported, and is sent to nobody but its own server
_MISPLACED = "cannot be used here: leave it as it was, type the value in its place, or use sudo"

_SERVER_WITHOUT_PATH = re.compile(r"(?:udp|tcp|tls|https)://[^/@?\s]*(?:/dns-query)?")
_DEVICE_ID = re.compile(r"(?i)[0-9a-f]{0,4}(?:[.:-][0-9a-f]{0,4}){2,7}(?:/[0-9]{1,3})?")
_SET_KEY = re.compile(r"(?i)(?:geosite|list):[\w.!@-]+")
_BROKEN_URL = re.compile(r"(?i)^https?[^\w.-]++\w|:\W?/\W?/")
_NODE_FILE = re.compile(r"[\w ./~\\-]{1,200}\.conf")
_BETWEEN_VALUES = re.compile(r"(#[^\r\n]*)|[^\s,\[\]{}]+")
_SYNTAX = re.compile(r"""[-:?"'<.~]+|null|Null|NULL|!!\w+|\*[\w-]+|%YAML|1\.[12]""")
_USERS_BLOCK = re.compile(r"\busers? ?:.*(?:\n[ \t#]{2}.*)*")
_COMMENTED_ENTRY = re.compile(
    r"""[#\s-]*+([^\s:]++):\s*+(["']?)((?:\S|\s++(?=[^#]))+?)\2(?:\s++#.*)?$"""
)
_SECRETS_IN_COMMENTS = (
    re.compile(r"""(?<=["'])(\w{1,20}://(?!\.\.\.)[^"']+)"""),
    re.compile(r"""(?<![\w"'])(\w{1,20}://(?!\.\.\.)(?:\S|\s++(?=[^#]))++)"""),
    re.compile(r"(?i)(?:password|passphrase|secret|token|key)(?: ?[:=]| is )\s*+(.*\S)"),
    re.compile(r"(?<!\S)([^\s:]++:[^\s@]++@\S+)"),
    re.compile(r"(?<![\w+/=-])((?=[\w+/=-]{20})[A-Za-z_+/=-]*+\d[\w+/=-]*)"),  # a key or a UUID
)

_OWNER_SETTINGS = (
    *("proxy.address", "proxy.socks_port", "proxy.http_port", "proxy.users", "proxy.allow"),
    *("proxy.mixed_port", "dns.address", "dns.port", "dns.allow", "control.users"),
    *("web.address", "web.port"),
)
_USE_SUDO = "`sudo turnout config edit`"


Keys = tuple[str, ...]


class Scalar(NamedTuple):
    keys: Keys  # the keys above it, with misspellings corrected
    start: int  # inside its quotes. An alias has no text of its own, so `end` is the same
    end: int
    text: str
    is_key: bool = False


def find_scalars(text: str) -> tuple[list[Scalar], bool]:
    """Also says whether the text is valid YAML. If not, indentation tells what is under what."""
    try:
        return list(scalars_of(parse_tree(text, Path()), text)), True
    except ConfigError:
        return list(_scan_lines(text)), False


def scalars_of(value: Value, text: str, keys: Keys = ()) -> Iterator[Scalar]:
    """What an alias repeats is given again, under the alias's keys."""
    if isinstance(value.data, dict):
        for name, child in value.data.items():
            if child.key:
                yield _scalar(child.key, text, keys)._replace(is_key=True)
            yield from scalars_of(child, text, _with_key(keys, name))
    elif isinstance(value.data, list):
        for child in value.data:
            yield from scalars_of(child, text, keys)
    elif not value.null:
        yield _scalar(value, text, keys)


def _scalar(value: Value, text: str, keys: Keys) -> Scalar:
    start, end = _end_of(_PROPERTIES, text, value.start, value.end), value.end
    if text.startswith("*", start):
        end = start
    elif value.style in ("'", '"'):
        start, end = start + 1, end - 1
    return Scalar(keys, start, end, str(value.data))


def _scan_lines(text: str) -> Iterator[Scalar]:
    above: list[tuple[int, Keys]] = []  # each enclosing key's column, and the keys down to it
    for line in re.finditer(r"[^\r\n]+", text):
        at, end = _end_of(_LEAD, text, *line.span()), line.end()
        if at == end or text[at] == "#":
            continue
        column = len(text[line.start() : at].expandtabs(2))
        while above and above[-1][0] >= column:
            above.pop()
        keys = above[-1][1] if above else ()
        if key := _KEY.match(text, at, end):
            yield Scalar(keys, *key.span(1), key[1], is_key=True)
            keys, at = _with_key(keys, key[1]), key.end()
            above.append((column, keys))
        yield from _scan_values(text, at, end, keys)


def _scan_values(text: str, at: int, end: int, keys: Keys) -> Iterator[Scalar]:
    brackets: list[Keys] = []
    while at < end and text[at] != "#":
        if text[at] in "[{":
            brackets.append(keys)
        elif brackets and text[at] in ",]}":
            keys = brackets[-1] if text[at] == "," else brackets.pop()
        elif brackets and (key := _KEY.match(text, at, end)):
            yield Scalar(keys, *key.span(1), key[1], is_key=True)
            keys, at = _with_key(keys, key[1]), key.end() - 1
        elif not text[at].isspace():
            plain = _PLAIN_IN_BRACKETS if brackets else _PLAIN
            if found := _QUOTED.match(text, at, end) or plain.match(text, at, end):
                inside = found.lastindex or 0
                yield Scalar(keys, *found.span(inside), found[inside])
                at = found.end() - 1
        at += 1


def _with_key(keys: Keys, key: str) -> Keys:
    if not re.fullmatch(r"[\w.-]{1,64}", key):
        return (*keys, "_")  # it may be a secret that lost its place
    is_name = len(keys) == 1 and keys[0] in NAMED_SECTIONS
    return (*keys[:8], key if is_name else _corrected(key))


@lru_cache(maxsize=256)
def _corrected(key: str) -> str:
    return next(iter(get_close_matches(key, KNOWN_KEYS, n=1, cutoff=0.8)), key)


def _end_of(pattern: re.Pattern[str], text: str, start: int, end: int) -> int:
    found = pattern.match(text, start, end)
    return found.end() if found else start


Span = tuple[int, int]


@dataclass(slots=True)
class _Secret:
    name: str
    roles: set[str]
    value: str | None = field(default=None, repr=False)  # as YAML reads it, where that is known


class Redacted:
    """`text` is the configuration with a placeholder for each secret, named after its key."""

    def __init__(self, original: str, path: Path) -> None:
        self._path = path
        self._secrets: dict[str, tuple[str, _Secret]] = {}
        pieces, position, uses = [], 0, Counter[str]()
        for (start, end), secret in _find_secrets(original).items():
            uses[secret.name] += 1
            while (placeholder := _placeholder(secret.name, uses[secret.name])) in self._secrets:
                uses[secret.name] += 1
            self._secrets[placeholder] = original[start:end], secret
            pieces += [original[position:start], placeholder]
            position = end
        self.text = "".join(pieces) + original[position:]

    def restore(self, edited: str) -> str:
        """`edited` with the secrets back. Its errors hold no secret."""
        scalars = list(scalars_of(parse_tree(edited, self._path), edited))
        meant = [self._meaning(scalar, edited) for scalar in scalars]
        pieces, position, length = [], 0, 0
        placed: dict[Span, re.Match[str]] = {}
        for found in _PLACEHOLDER.finditer(edited):
            if found[0] in self._secrets:
                written = self._secrets[found[0]][0]
                pieces += [edited[position : found.start()], written]
                length += found.start() - position + len(written)
                placed[length - len(written), length], position = found, found.end()
        restored = "".join(pieces) + edited[position:]
        now, is_valid = find_scalars(restored)
        hidden = _find_secrets(restored)
        for span, found in placed.items():
            if span not in hidden:  # exactly, or a comment could join it to other text
                raise self._refusal(edited, found.start(), f"{found[0]} {_MISPLACED}")
        if not is_valid or len(now) != len(meant) or any(map(_differs, now, meant)):
            cause = "a secret no longer reads the same: put back the quotes around its placeholder"
            raise ConfigError.at(self._path, None, cause)
        return restored

    def _meaning(self, scalar: Scalar, edited: str) -> str | None:
        """The value that it must have once restored. None if that is not known."""
        if not (found := _PLACEHOLDER.search(scalar.text)):
            return scalar.text
        if found[0] not in self._secrets:
            cause = f"{found[0]} stands for nothing in the file: type the value in its place"
            raise self._refusal(edited, scalar.start, cause)
        secret = self._secrets[found[0]][1]
        if found[0] != scalar.text or _role(scalar) not in (*secret.roles, _OPEN_ROLE):
            raise self._refusal(edited, scalar.start, f"{found[0]} {_MISPLACED}")
        if "\ufffd" in self._secrets[found[0]][0]:
            cause = f"{found[0]} is not valid text in the file: type the value in its place"
            raise self._refusal(edited, scalar.start, cause)
        return secret.value

    def _refusal(self, edited: str, index: int, cause: str) -> ConfigError:
        return ConfigError.at(self._path, line_at(edited, index), cause)


def _placeholder(name: str, number: int) -> str:
    return f"<secret {name}>" if number == 1 else f"<secret {name}-{number}>"


def _differs(scalar: Scalar, meant: str | None) -> bool:
    return meant not in (None, scalar.text)


def _is_within(span: Span, ordered: list[Span]) -> bool:
    index = bisect_right(ordered, span[0], key=lambda each: each[0])
    return index > 0 and ordered[index - 1][1] >= span[1]


def _find_secrets(text: str) -> dict[Span, _Secret]:
    """In the order of the text, and none overlapping."""
    scalars, is_valid = find_scalars(text)
    secrets: dict[Span, _Secret] = {}
    for scalar in scalars:
        if scalar.start < scalar.end and _is_secret(scalar):
            name, value = ".".join(scalar.keys) or "text", scalar.text if is_valid else None
            secret = secrets.setdefault((scalar.start, scalar.end), _Secret(name, set(), value))
            secret.roles.add(_role(scalar))
    users = [found.span() for found in _USERS_BLOCK.finditer(text)]
    aliases = set(re.findall(r"\*([\w-]+)", text))
    position = 0
    for start, end in [*sorted({(each.start, each.end) for each in scalars}), (len(text),) * 2]:
        for word in _BETWEEN_VALUES.finditer(text, position, start):
            if word[1]:
                spans = list(_comment_secrets(word, _is_within((word.start(),) * 2, users)))
            else:  # such as a password that YAML took for an anchor
                is_anchor = word[0].startswith("&") and word[0][1:] in aliases
                spans = [] if is_anchor or _SYNTAX.fullmatch(word[0]) else [word.span()]
            secrets |= {span: _Secret(_COMMENT, set()) for span in spans}
        position = max(position, end)
    return dict(sorted(secrets.items()))


def _comment_secrets(comment: re.Match[str], among_users: bool) -> Iterator[Span]:
    """Links, what looks like a key or a password, and entries that were commented out."""
    text = comment[0].rstrip()
    spans = [found.span(1) for each in _SECRETS_IN_COMMENTS for found in each.finditer(text)]
    if entry := _COMMENTED_ENTRY.match(text):
        is_value = entry[2] or (" " not in entry[3] and entry[1] not in KNOWN_KEYS)
        if among_users or (is_value and not entry[3].startswith("//")):
            spans.append(entry.span(3))
    elif among_users and text[1:].isprintable() and text[1:] and " " not in text:
        spans.append((1, len(text)))  # a password that starts with #
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    for start, end in merged:
        yield comment.start() + start, comment.start() + end


def _is_secret(scalar: Scalar) -> bool:
    keys, text = scalar.keys, scalar.text
    section = keys[0] if keys else ""
    below = keys[2:] if section in NAMED_SECTIONS else keys
    if "://" in text:
        return not (section == "dns" and _SERVER_WITHOUT_PATH.fullmatch(text))
    if "rules" not in below and _BROKEN_URL.search(text):
        return True
    if keys[:2] == ("dns", "hosts") and as_address(text):
        return False
    if section == "devices" and not scalar.is_key and _DEVICE_ID.fullmatch(text):
        return False
    if scalar.is_key and keys[:2] == ("dns", "names") and _SET_KEY.fullmatch(text):
        return False
    if scalar.is_key:
        return "rules" not in below and bool(re.search("[:@=]", text))
    if _is_sent_to_provider(keys):
        return True
    if "users" in below and below[-2:] != ("rules", "users"):
        return keys != ("control", "users")
    if re.search(r":\s", text) and "rules" not in below:  # an open quote took in other entries
        return True
    if (len(keys) == 2 and section in NAMED_SECTIONS) or (section, *below) == ("nodes", "link"):
        return section in ("subscriptions", "devices", "networks") or (
            section == "nodes" and not _NODE_FILE.fullmatch(text)
        )
    is_plain = bool(below) and (below[-1] in PLAIN_KEYS or "rules" in below)
    return not (is_plain or keys[:2] == ("dns", "names") or keys[::2] == ("groups", "nodes"))


def _is_sent_to_provider(keys: Keys) -> bool:
    """Whatever lies deeper than a subscription's own keys is taken for a header."""
    return keys[:1] == ("subscriptions",) and (len(keys) > 3 or keys[2:] == ("device_id",))


def _role(scalar: Scalar) -> str:
    """What a value there is used for. Renaming a node or a list leaves that the same."""
    keys = scalar.keys
    if keys[::2] == ("nodes", "link") and len(keys) == 3:
        keys = keys[:2]
    if len(keys) > 1 and keys[0] in NAMED_SECTIONS:
        keys = (keys[0], *(() if keys[2:] == ("url",) and keys[0] != "groups" else keys[2:]))
    elif keys[:2] in (("dns", "direct"), ("dns", "tunnel"), ("dns", "names")):
        keys = ("dns", "servers")
    return ".".join(keys) + (" key" if scalar.is_key else "")


def accept_edit(edited: str, on_disk: str, running: Config) -> tuple[str, Config]:
    """The text to save, with its secrets back, and what it says."""
    path = running.path
    document = Document(Redacted(on_disk, path).restore(edited.removeprefix("\ufeff")), path)
    before, was_valid = find_scalars(on_disk)
    # First, because loading reads the files.
    _refuse_new_files(document, before, was_valid, running)
    config = parse_config(document.text, path)
    _refuse_new_access(document, config, before, running)
    _refuse_new_fronts(document, edited, config, running)
    _refuse_moved_headers(edited.removeprefix("\ufeff"), config, before)
    return document.text, config


def _refuse_new_fronts(document: Document, edited: str, config: Config, running: Config) -> None:
    """A front of the editor's own would be shown the password of a link that they cannot see."""
    known, wanted = list(ways(running).values()), ways(config)
    for name in config.vias:
        link = document.get(["nodes", name, "link"])
        is_hidden = link is not None and str(link.data) not in edited
        if link and is_hidden and wanted[name] not in known and _is_exposed(config.nodes[name]):
            cause = (
                f"a new front of node {name} could read its password: type the link in its place,"
                f" or use {_USE_SUDO}"
            )
            raise ConfigError.at(running.path, link.line, cause)


def _is_exposed(node: Node) -> bool:
    """Whether whoever carries the connection to its server can learn the login."""
    if (security := security_of(node)) is not None:
        return isinstance(security, Tls) and security.insecure
    if isinstance(node, SocksProxy | HttpProxy):
        return bool(node.username or node.password)
    return isinstance(node, Vless | Trojan) or (isinstance(node, Ssh) and not node.host_keys)


def _refuse_moved_headers(edited: str, config: Config, before: list[Scalar]) -> None:
    """A hidden header stays with its URL, or an editor could have it sent to their own server."""
    urls = {
        each.keys[1]: each.text.strip()
        for each in before
        if each.keys[::2] == ("subscriptions", "url") and not each.is_key
    }
    for each in find_scalars(edited)[0]:
        if _is_sent_to_provider(each.keys) and _PLACEHOLDER.fullmatch(each.text):
            owner = each.text.partition(".")[2].partition(".")[0]
            subscription = config.subscriptions.get(each.keys[1])
            if subscription is None or subscription.url != urls.get(owner):
                cause = f"{each.text} belongs to another URL: type the value in its place"
                raise ConfigError.at(config.path, line_at(edited, each.start), cause)


def _refuse_new_files(
    document: Document, before: list[Scalar], was_valid: bool, running: Config
) -> None:
    """A file keeps its use: the lines that a list skips are reported, and a node's hold its key."""
    path = running.path
    known = {("lists", each.source) for each in running.lists.values()}
    known |= {("geosite", running.geosite), ("geoip", running.geoip), ("asn", running.asn)}
    known |= {("subscriptions", each.path) for each in running.subscriptions.values() if each.path}
    written = {
        (each.keys[0], each.text)
        for each in before
        if each.keys and not each.is_key and each.keys[-1] not in ("format", "every", "via")
        if each.keys[0] != "subscriptions" or each.keys[2:] == ("path",)
        # In broken YAML a node's file may seem to stand under `lists`.
        if was_valid or each.keys[0] == "nodes"
    }
    problems = []
    for each in references(document):
        section = str(each.keys[0])
        if (section, each.written) in written:
            continue
        if (section, node_files.locate(each.written, path)) not in known:
            command = {"nodes": "`turnout node add NAME FILE`", "lists": "`turnout list add`"}
            command["subscriptions"] = command["nodes"]
            how = f"{command[section]} or {_USE_SUDO}" if section in command else _USE_SUDO
            cause = f"this is no link or URL, and only root may name a new file: use {how}"
            problems.append(Problem(path, each.line, cause))
    if problems:
        raise ConfigError.listing(problems)


def owner_settings_changed(old: Config, new: Config) -> list[str]:
    """Those that only root may change."""
    return [name for name in _OWNER_SETTINGS if attrgetter(name)(old) != attrgetter(name)(new)]


def _refuse_new_access(
    document: Document, config: Config, before: list[Scalar], running: Config
) -> None:
    after, problems = find_scalars(document.text)[0], []
    for setting in _OWNER_SETTINGS:
        keys, get = tuple(setting.split(".")), attrgetter(setting)
        was, now = (
            [(s.keys, s.text) for s in side if s.keys[:2] == keys] for side in (before, after)
        )
        if get(config) != get(running) and not (now and now == was):
            value = document.get(keys)
            cause = (
                f"only root may change {setting}, which decides where Turnout listens or whom it "
                f"admits: use {_USE_SUDO}"
            )
            problems.append(Problem(running.path, value.key_line if value else None, cause))
    if problems:
        raise ConfigError.listing(problems)
