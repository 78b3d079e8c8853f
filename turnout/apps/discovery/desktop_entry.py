"""The freedesktop.org desktop entry format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from turnout.apps.discovery import command
from turnout.apps.discovery.scan import Broken

_GROUP = re.compile(r"^[ \t]*\[(?:KDE )?Desktop Entry\][ \t\r]*$", re.MULTILINE)
_NEXT_GROUP = re.compile(r"\n[ \t]*\[")
_KEYS = (
    "Type|Exec|TryExec|Path|Icon|Hidden|NoDisplay|Categories|StartupWMClass|DBusActivatable"
    "|X-Flatpak|X-SnapInstanceName|X-AppImage-Version"
)
_ESCAPE = re.compile(r"\\([sntr\\])")
_ESCAPED = {"s": " ", "n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
_FIELD_CODE = re.compile(r"%([fFuUdDnNickvm%])")
_LOCALE = re.compile(r"([A-Za-z]+)(_\w+)?(?:\.[^@]*)?(@\w+)?")


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    argv: list[str]
    keys: dict[str, str]

    def flag(self, key: str) -> bool:
        return _is_true(self.keys.get(key, ""))


def locales(environment: Mapping[str, str]) -> list[str]:
    """The suffixes of localised keys to try, best first."""
    chosen = next(filter(None, map(environment.get, ("LC_ALL", "LC_MESSAGES", "LANG"))), "")
    found = []
    for name in [*environment.get("LANGUAGE", "").split(":"), chosen]:
        if match := _LOCALE.fullmatch(name):
            language, country, modifier = match.groups("")
            found += [language + rest for rest in (country + modifier, country, modifier, "")]
    return list(dict.fromkeys(found))


class Parser:
    """Picks out only the keys in use: most of a real entry is translations."""

    def __init__(self, wanted_locales: list[str]) -> None:
        self._names = [*(f"Name[{locale}]" for locale in wanted_locales), "Name"]
        keys = "|".join([_KEYS, *map(re.escape, self._names)])
        self._line = re.compile(rf"\n[ \t]*({keys})(?:\[\$[a-z]+\])?[ \t]*=(.*)")

    def parse(self, data: bytes) -> Entry | None:
        """None for an entry that is deleted, or is not an application's."""
        text = data.decode(errors="replace").removeprefix("\ufeff")
        if (group := _GROUP.search(text)) is None:
            raise Broken("there is no [Desktop Entry] group", 1)
        end = _NEXT_GROUP.search(text, group.end())
        found = self._line.finditer(text, group.end(), end.start() if end else len(text))
        lines = {match[1]: match for match in found}
        keys = {key: _unescaped(match[2].strip()) for key, match in lines.items()}
        if _is_true(keys.get("Hidden", "")) or keys.get("Type", "Application") != "Application":
            return None
        place = lines["Exec"].start() + 1 if "Exec" in lines else group.start()
        try:
            argv = _arguments(keys.get("Exec", ""))
            if not argv and not _is_true(keys.get("DBusActivatable", "")):
                raise Broken("Exec is missing or empty")
        except Broken as error:
            raise Broken(str(error), text.count("\n", 0, place) + 1) from None
        if not (name := next(filter(None, map(keys.get, self._names)), None)):
            raise Broken("Name is missing", text.count("\n", 0, group.start()) + 1)
        return Entry(name, argv, keys)


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "1")


def _unescaped(value: str) -> str:
    return _ESCAPE.sub(lambda match: _ESCAPED[match[1]], value) if "\\" in value else value


def _arguments(line: str) -> list[str]:
    if "\0" in line:
        raise Broken("Exec holds a NUL character")
    filled = (_FIELD_CODE.sub(lambda code: "%" * (code[1] == "%"), w) for w in command.split(line))
    return [word for word in filled if word and word not in ("@@", "@@u")]
