"""Reads the `subscriptions` key, and reports on what each subscription lacks."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from turnout.config import node_files
from turnout.config.errors import ConfigError, Problem
from turnout.config.groups import routes_named, web_url
from turnout.config.members import exclusion, read_links
from turnout.config.model import Config, Subscription
from turnout.config.reader import FALSE_WORDS, TRUE_WORDS, Entries, Reader, filled, interval
from turnout.config.tree import Value, show_key
from turnout.core.regexes import compile_regex
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.nodes.subscription import MAX_BYTES

MAX_HEADERS = 32
MAX_HEADER_LENGTH = 4096

_FOR_URLS = ("every", "via", "user_agent", "headers", "device_id")
_HEADER_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_OUR_HEADERS = ("connection", "content-length", "transfer-encoding", "accept-encoding", "host")


def read_subscriptions(
    reader: Reader, entries: Entries, names: Collection[str], unsaved: Mapping[str, bytes]
) -> dict[str, Subscription]:
    """`unsaved` holds the files of links that are yet to be written, by file name."""
    subscriptions = {}
    for name, value in entries.items():
        label = f"subscription {show_key(name)}"
        keys = {} if value.null else {"url": value}
        if isinstance(value.data, dict):
            keys = reader.section(value, label, ("url", "path", "match", "exclude", *_FOR_URLS))
        if ("url" in keys) == ("path" in keys):
            reader.note(value.key_line, f"{label} needs a URL, or else the path of a file")
        match = reader.scalar(keys.get("match"), f"{label}: match", _pattern, None)
        exclude = reader.scalar(keys.get("exclude"), f"{label}: exclude", _pattern, None)
        if "path" in keys:
            subscription = _from_file(reader, label, keys, exclusion(match, exclude), unsaved)
        else:
            subscription = _from_url(reader, label, keys, names)
        subscriptions[name] = replace(
            subscription, match=match, exclude=exclude, line=value.key_line
        )
    return subscriptions


def _from_url(reader: Reader, label: str, keys: Entries, names: Collection[str]) -> Subscription:
    via = reader.scalar(keys.get("via"), f"{label}: via", filled, None)
    if via is not None and via.lower() in (DIRECT, TUNNEL):
        via = via.lower()
    elif via is not None and via not in names:
        reader.note(keys["via"].line, f"{label}: via must be direct, tunnel, a node or a group")
    headers = _read_headers(reader, label, keys.get("headers"))
    agent = headers.pop("User-Agent", None)
    device_id: str | bool = False
    return Subscription(
        url=reader.scalar(keys.get("url"), label, web_url, ""),
        every=reader.scalar(keys.get("every"), f"{label}: every", interval, None),
        via=via,
        user_agent=reader.scalar(keys.get("user_agent"), f"{label}: user_agent", _header, agent),
        headers=headers,
        device_id=reader.scalar(keys.get("device_id"), f"{label}: device_id", _device, device_id),
    )


def _from_file(
    reader: Reader,
    label: str,
    keys: Entries,
    is_excluded: Callable[[str], bool],
    unsaved: Mapping[str, bytes],
) -> Subscription:
    for key in sorted(keys.keys() & _FOR_URLS):
        reader.note(keys[key].key_line, f"{label}: {key} is for a URL, and this is a file")
    if (written := reader.scalar(keys["path"], f"{label}: path", _path, None)) is None:
        return Subscription("")
    path = node_files.locate(written, reader.path)
    try:
        data = unsaved.get(written) or node_files.read_secret_file(path, MAX_BYTES)
        return Subscription("", path, read_links(data, is_excluded))
    except ConfigError as error:
        reader.problems += error.problems
    except OSError as error:
        reader.note(keys["path"].line, f"{label}: its file cannot be read: {error.strerror}")
    except ValueError as error:
        reader.note(keys["path"].line, f"{label}: its file cannot be used: {error}")
    return Subscription("")


def _read_headers(reader: Reader, label: str, value: Value | None) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, text in reader.mapping(value, f"{label}: headers").items():
        if fault := _name_fault(name):
            reader.note(text.key_line, f"{label}: {fault}")
        elif len(headers) == MAX_HEADERS:
            reader.note(text.key_line, f"{label} has more than {MAX_HEADERS} headers")
            break
        else:
            headers[name.title()] = reader.scalar(text, f"{label}: each header", _header, "")
    return headers


def check_header(name: str, text: str) -> None:
    """Raises a ValueError, which never quotes the value, if a subscription cannot send it."""
    if fault := _name_fault(name):
        raise ValueError(fault)
    try:
        _header(text)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _name_fault(name: str) -> str | None:
    if not _HEADER_NAME.fullmatch(name):
        return "a header's name takes letters, digits and '-'"
    return f"Turnout sets the header {name} itself" if name.lower() in _OUR_HEADERS else None


def _header(text: str) -> str:
    if not filled(text).isascii() or len(text) > MAX_HEADER_LENGTH:
        raise ValueError(f"must be ASCII, of up to {MAX_HEADER_LENGTH} characters")
    return text.strip()


def _device(text: str) -> str | bool:
    word = text.strip().lower()
    return word in TRUE_WORDS if word in TRUE_WORDS | FALSE_WORDS else _header(text)


def _pattern(text: str) -> str:
    filled(text)
    try:
        compile_regex(text)
    except ValueError as error:
        raise ValueError(f"is {error}") from None
    return text


def _path(text: str) -> str:
    if "://" in text:
        raise ValueError("must name a file; a web address goes in `url`")
    filled(text)
    return text


def member_warnings(config: Config) -> list[str]:
    """What subscriptions lack, and the names in use that they no longer have."""
    warnings = []
    for name, subscription in config.subscriptions.items():
        causes = [subscription.problem] if subscription.problem else []
        for gone in routes_named(config):
            if subscription.members and gone.startswith(f"{name}.") and gone not in config.nodes:
                causes.append(f"it has no node {gone} now, so what is sent there is refused")
        for group_name, group in config.groups.items():
            for gone in group.listed if subscription.members else ():
                if gone.startswith(f"{name}.") and gone not in config.nodes:
                    causes.append(f"it has no node {gone} now, so {group_name} does without it")
        warnings += [
            str(Problem(config.path, subscription.line, f"subscription {name}: {cause}"))
            for cause in causes
        ]
    return warnings
