"""Turns a rule's applications into the programs that an engine would see."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Final

from turnout.apps.model import App
from turnout.apps.owner_names import MULTI_CALL
from turnout.convert.exporting.programs import is_path
from turnout.core.rules import AllOf, Not, OwnerIs, Rule, Test, parts_of
from turnout.engines.export_model import Platform

MAX_VARIANTS: Final = 256

_SYSTEMS: Final[dict[str, Platform]] = {"darwin": "macos", "win32": "windows"}
_APPLICATION_ID = re.compile(r"(com|org|net|io)(\.[\w-]+)+|[a-z][\w-]*(\.[A-Za-z][\w-]*){2,}")
_PROGRAM_ENDINGS: Final = (".exe", ".bin", ".appimage", ".x86_64", ".real")


class UnknownPrograms(ValueError):
    """The text is the reason."""


def this_platform() -> Platform:
    return _SYSTEMS.get(sys.platform, "linux")


class Programs:
    """For a desktop platform. What is installed here says nothing about another one."""

    def __init__(self, platform: Platform, installed: Callable[[], list[App]]) -> None:
        self._is_local = platform == this_platform()
        self._installed = installed

    def variants(self, rule: Rule) -> list[Rule]:
        """Rules that together say the same, and name only programs."""
        choices = [self._choices(part) for part in parts_of(rule.condition)]
        if prod(map(len, choices)) > MAX_VARIANTS:
            raise UnknownPrograms(f"it stands for more than {MAX_VARIANTS} programs")
        wholes = (sum(chosen, ()) for chosen in product(*choices))
        return [replace(rule, condition=AllOf(p) if len(p) > 1 else p[0]) for p in wholes]

    def scripts(self, rule: Rule) -> list[str]:
        """The programs that it names which an engine sees only as their interpreter."""
        values = (key.partition(":")[2] for key in rule.owners if not key.startswith("user:"))
        return [each for each in values if self._is_local and _is_script(shutil.which(each) or "")]

    @cached_property
    def _apps(self) -> list[App]:
        return self._installed() if self._is_local else []

    def _choices(self, part: Test | Not) -> list[tuple[Test | Not, ...]]:
        test = part.test if isinstance(part, Not) else part
        if not isinstance(test, OwnerIs) or test.key.startswith("user:"):
            return [(part,)]
        kind, _, value = test.key.partition(":")
        tests = [OwnerIs(f"{kind}:{each}") for each in dict.fromkeys(self._programs(value))]
        if not tests:
            raise UnknownPrograms(f"{value} is an application's id whose programs are not known")
        return [tuple(map(Not, tests))] if isinstance(part, Not) else [(each,) for each in tests]

    def _programs(self, value: str) -> Iterator[str]:
        if is_path(value):
            yield value
            if self._is_local and value.startswith("/"):  # engines see what a link points to
                target = os.path.realpath(value)
                if os.path.basename(target) not in MULTI_CALL:
                    yield os.path.join(target, "") if value.endswith("/") else target
            return
        apps = [app for app in self._apps if app.id == value]
        is_id = _APPLICATION_ID.fullmatch(value) and not value.lower().endswith(_PROGRAM_ENDINGS)
        is_id = is_id or any(app.signs.flatpak or app.signs.steam for app in apps)
        if not is_id or (self._is_local and shutil.which(value)):
            yield value
        for app in apps:
            yield from (path for path in app.signs.paths if not _is_script(path))
            yield from (*app.signs.folders, *app.signs.names)


def _is_script(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False
