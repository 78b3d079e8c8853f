"""Reads the `subscriptions` key, and reports on what each subscription lacks."""

from collections.abc import Collection

from turnout.config.errors import Problem
from turnout.config.groups import routes_named, web_url
from turnout.config.model import Config, Subscription
from turnout.config.node_files import locate
from turnout.config.reader import Entries, Reader, filled, interval
from turnout.config.tree import Value, show_key
from turnout.core.verdict import DIRECT, TUNNEL

_KEYS = ("url", "path", "every", "via", "user_agent", "headers", "exclude", "device_id")


def read_subscriptions(
    reader: Reader, entries: Entries, names: Collection[str]
) -> dict[str, Subscription]:
    return {name: _subscription(reader, name, value, names) for name, value in entries.items()}


def _subscription(reader: Reader, name: str, value: Value, names: Collection[str]) -> Subscription:
    label = f"subscription {show_key(name)}"
    keys = {} if value.null else {"url": value}
    if isinstance(value.data, dict):
        keys = reader.section(value, label, _KEYS)
    if ("url" in keys) == ("path" in keys):
        reader.note(value.key_line, f"{label} needs a URL, or else the path of a file")
    via = reader.scalar(keys.get("via"), f"{label}: via", filled, None)
    if via is not None and via.lower() in (DIRECT, TUNNEL):
        via = via.lower()
    elif via is not None and via not in names:
        reader.note(keys["via"].line, f"{label}: via must be direct, tunnel, a node or a group")
    written = reader.scalar(keys.get("path"), f"{label}: path", filled, None)
    headers = reader.mapping(keys.get("headers"), f"{label}: headers")
    return Subscription(
        url=reader.scalar(keys.get("url"), label, web_url, ""),
        path=locate(written, reader.path) if written else None,
        every=reader.scalar(keys.get("every"), f"{label}: every", interval, None),
        via=via,
        user_agent=reader.scalar(keys.get("user_agent"), f"{label}: user_agent", filled, None),
        headers={
            header: reader.scalar(text, f"{label}: each header", filled, "")
            for header, text in headers.items()
        },
        exclude=reader.scalar(keys.get("exclude"), f"{label}: exclude", filled, None),
        device_id=reader.scalar(keys.get("device_id"), f"{label}: device_id", filled, None),
        line=value.key_line,
    )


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
