"""The file while it is being edited, and what every subject's edits ask of it."""

from collections.abc import Callable
from pathlib import Path

from turnout.config.devices import read_devices
from turnout.config.document import Data, Document, Keys
from turnout.config.errors import ConfigError
from turnout.config.groups import RouteNames
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.profiles import DEFAULT_PROFILE, Scope
from turnout.config.reader import Reader
from turnout.config.tree import Value
from turnout.nodes.model import Node


def profile_keys(name: str) -> list[str]:
    return ["split_tunnel"] if name == DEFAULT_PROFILE else ["profiles", name]


class Draft:
    def __init__(self, text: str, path: Path) -> None:
        self._original = text
        self.path = path
        self.document = Document(text, path)
        self.unsaved: dict[str, Node] = {}
        self.unsaved_links: dict[str, bytes] = {}
        self.new_files: dict[Path, str] = {}  # to write before the text
        self.new_lists: dict[Path, bytes] = {}  # to write before the rules are compiled
        self.unused_files: list[Path] = []  # to delete after it
        # Where traffic goes is known only once every edit is made.
        self.reports: list[tuple[str, Callable[[Config], str]]] = []
        self.checks: list[Callable[[Config], None]] = []  # each may refuse the result

    def check_original(self) -> None:
        """Raises what was wrong before any edit, with the lines of the file as it stands."""
        parse_config(self._original, self.path)

    def set(self, keys: Keys, data: Data) -> None:
        try:
            self.document.set(keys, data)
        except ConfigError:
            self.check_original()  # a section of the wrong type says more
            raise

    def active_name(self) -> str:
        return self.text_at(["profile"]) or DEFAULT_PROFILE

    def profile_names(self) -> list[str]:
        return [DEFAULT_PROFILE, *self.entries(["profiles"])]

    def active_keys(self) -> list[str]:
        if self.active_name() not in self.profile_names():
            self.check_original()  # refuses it, with the line
        return profile_keys(self.active_name())

    def rule_lists(self) -> list[list[str]]:
        """The keys of every list of rules, in any profile."""
        profiles = [profile_keys(name) for name in self.profile_names()]
        engines = [[*p, "engines", e] for p in profiles for e in self.entries([*p, "engines"])]
        return [[*keys, "rules"] for keys in profiles + engines]

    def route_names(self) -> RouteNames:
        declared = [*self.entries(["nodes"]), *self.entries(["groups"])]
        return RouteNames(declared, self.entries(["subscriptions"]))

    def scope(self) -> Scope:
        devices = read_devices(Reader(self.path), self.document.get(["devices"]))
        return Scope(
            self.route_names(),
            devices=devices,
            networks=self.entries(["networks"]),
            lists=self.entries(["lists"]),
        )

    def rule_items(self, keys: Keys) -> list[Value]:
        value = self.document.get(keys)
        if value is None or value.null:
            return []
        if not isinstance(value.data, list):
            raise self.refusal("rules must be a list: start each rule with '- '", value.line)
        return value.data

    def entries(self, keys: Keys) -> dict[str, Value]:
        value = self.document.get(keys)
        return value.data if value and isinstance(value.data, dict) else {}

    def text_at(self, keys: Keys) -> str | None:
        value = self.document.get(keys)
        return value.data if value and isinstance(value.data, str) and not value.null else None

    def report(self, what: str, effect: Callable[[Config], str]) -> None:
        self.reports.append((what, effect))

    def refusal(self, cause: str, line: int | None = None) -> ConfigError:
        return ConfigError.at(self.path, line, cause)
