"""One proxy of another tool's configuration, read so that no field goes unnoticed."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from turnout.core.addresses import show_endpoint
from turnout.nodes.link_syntax import LinkError, field_name, parse_host, parse_port

Query = dict[str, str]
Spelling = tuple[str, list[str], Query]  # a link's scheme, its login and its parameters


class Entry:
    """A mapping that remembers which keys were read. Its values may have any type."""

    def __init__(self, fields: object, what: str = "a proxy") -> None:
        if not isinstance(fields, Mapping):
            raise LinkError(f"{what} must be a mapping of `key: value`")
        self.fields: Mapping[Any, Any] = fields
        self._read: set[str] = set()
        self._sections: dict[str, Entry] = {}

    def __bool__(self) -> bool:
        return bool(self.fields)

    def items(self, key: str) -> list[str]:
        self._read.add(key)
        value = self.fields.get(key)
        items = value if isinstance(value, list) else [value]
        if not all(item is None or isinstance(item, str | int | float) for item in items):
            raise LinkError(f"{key} must be plain text")
        return [str(item) for item in items if item is not None]

    def text(self, *keys: str) -> str:
        """The first of these that is set; a list is joined with commas."""
        return next(filter(None, [",".join(self.items(key)) for key in keys]), "")

    def flag(self, key: str) -> str:
        return "1" if self.text(key).lower() in ("true", "yes", "on", "1") else ""

    def section(self, key: str) -> "Entry":
        if key not in self._sections:
            self._sections[key] = Entry(self.fields.get(key) or {}, key)
        return self._sections[key]

    def switched(self, key: str, switch: str = "enabled") -> "Entry":
        """A section that counts only while it is switched on."""
        if not self.section(key).flag(switch):
            self.skip(key)
            return Entry({})
        return self.section(key)

    def skip(self, *keys: str) -> None:
        """Marks keys as having no bearing on the node."""
        self._read.update(keys)

    def refuse(self, reasons: Mapping[str, str]) -> None:
        for key, what in reasons.items():
            if self.fields.get(key):
                raise LinkError(f"{what} ({key}) is not supported")

    def unread(self) -> Iterator[str]:
        """The names of the fields that are set, and that nothing has read."""
        for key, value in self.fields.items():
            if key in self._read or not _is_set(value):
                continue
            if key in self._sections:
                yield from (f"{key}.{name}" for name in self._sections[key].unread())
            else:
                yield field_name(str(key))

    def link(self, spelling: Spelling, host: str, port: str) -> str:
        """The share link, whose `ignored` parameter names the unread fields."""
        scheme, login, query = spelling
        endpoint = show_endpoint(parse_host(host), parse_port(port))
        query = query | {"ignored": ",".join(self.unread())}
        try:
            user = ":".join(quote(part, safe="") for part in login) + "@" if any(login) else ""
            pairs = urlencode({k: value for k, value in query.items() if value}, quote_via=quote)
        except UnicodeError:
            raise LinkError("the proxy is not valid text") from None
        return f"{scheme}://{user}{endpoint}{pairs and '?'}{pairs}"


def _is_set(value: object) -> bool:
    if isinstance(value, Mapping):
        value = value.get("enabled", value.get("enable", value))
    return bool(value) and value not in ("0", "false", "False")
