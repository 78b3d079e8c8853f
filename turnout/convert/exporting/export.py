"""Turns a configuration into an engine's own, or gives every reason why it cannot.

A rule's applications first become the programs that the engine would see.
"""

import json
import os
import re
import shutil
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from itertools import product
from math import prod
from typing import Final

from turnout.apps.model import App
from turnout.apps.owners.matching import MULTI_CALL
from turnout.config.compiled import config_warnings, load_sets
from turnout.config.errors import Problem
from turnout.config.groups import routes_named
from turnout.config.model import Config, Profile
from turnout.convert.exporting import sing_box_export, wireguard_export
from turnout.convert.exporting.capabilities import (
    PHONES,
    TITLES,
    dns_objections,
    own_block,
    supports,
    table_objections,
)
from turnout.convert.exporting.model import (
    Engine,
    Export,
    Objection,
    is_path,
)
from turnout.convert.exporting.routes import Routes
from turnout.core.errors import BadInput
from turnout.core.rules import AllOf, Not, OwnerIs, Rule, Test, parts_of
from turnout.engines import sing_box, xray
from turnout.engines.common import Need, Platform, minimum
from turnout.nodes.wireguard import WireGuard
from turnout.upstream.engine import sing_box_child, xray_child
from turnout.upstream.engine.builds import NoAnswerYet
from turnout.upstream.engine.installed import COMMAND_WAIT
from turnout.upstream.programs import find_program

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


class Refused(BadInput):
    """Its text has a line for each objection, however many there are."""


class Exporting:
    """Making one raises `Refused` unless the engine can express the whole profile."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        platform: Platform,
        tun: bool | None,  # None: what the engine usually does there
        installed: Callable[[], list[App]],
    ) -> None:
        if tun is None:
            tun = engine == "wireguard" or (
                platform in PHONES and supports("tun", engine, platform)
            )
        if not supports("tun" if tun else "proxy", engine, platform):
            lacking, other = ("TUN", "--proxy") if tun else ("proxy", "--tun")
            raise BadInput(
                f"{TITLES[engine]} on {TITLES[platform]} has no {lacking} mode; use {other}"
            )
        self.has_own_block = engine in config.active.engines
        self.profile = _profile_for(config.active, engine)
        self._config = replace(config, split_tunnel=self.profile, profile=None)
        self._writer = import_module(f"turnout.convert.exporting.{engine.replace('-', '_')}_export")
        self._programs = Programs(platform, installed)
        self._routes = Routes(config, engine, platform)
        self._export = _export_of(self._config, self._routes, engine, platform, tun)
        self._pinned: list[str] = []
        if objections := self._objections():
            raise Refused("\n".join(dict.fromkeys(map(self._show, objections))))

    def render(self) -> str:
        return self._text

    def min_version(self) -> str | None:
        """The oldest version of the engine that honours the whole export. WireGuard has none."""
        return str(minimum(self._needs)) if self._needs else None

    def build_tags(self) -> dict[str, str]:
        """What a sing-box must have been built with, and what for."""
        is_sing_box = self._export.engine == "sing-box"
        return sing_box_export.required_tags(self._export) if is_sing_box else {}

    def requirement(self) -> str | None:
        """A sentence that gives `min_version` and `build_tags`."""
        if (version := self.min_version()) is None:
            return None
        tags = ", ".join(sorted(self.build_tags()))
        built = f", built with {tags}" if tags else ""
        return f"The config needs {TITLES[self._export.engine]} {version} or later{built}."

    def warnings(self) -> list[str]:
        return [
            *config_warnings(self._config),
            *self._app_warnings(),
            *self._setting_warnings(),
            *self._routes.notes(routes_named(self._config)),
            *self._pinned,
            *self._writer.cautions(self._export),
            *self._installed_warnings(),
        ]

    @cached_property
    def _text(self) -> str:
        return str(self._writer.render(self._export))

    @cached_property
    def _needs(self) -> set[Need]:
        if self._export.engine == "xray":
            return xray.needs(json.loads(self._text), self._export.platform)
        if self._export.engine == "sing-box":
            return sing_box.needs(json.loads(self._text))
        return set()

    def _installed_warnings(self) -> Iterator[str]:
        """Of an engine on PATH that cannot run an export for this machine's platform."""
        is_local = self._export.platform == this_platform()
        if not (is_local and self._needs and (path := find_program(self._export.engine))):
            return
        while True:
            try:
                if lack := self._lack_of(path):
                    yield f"{path} is not fit to run this config: {lack}"
                return
            except NoAnswerYet as pending:
                if not pending.wait(COMMAND_WAIT):
                    yield str(pending)
                    return

    def _lack_of(self, path: str) -> str | None:
        if self._export.engine == "sing-box":
            build = sing_box_child.program_build(path)
            return sing_box_child.lack_of(build, self._needs, self.build_tags())
        return xray_child.lack_of(xray_child.program_build(path), self._needs, "on PATH")

    def _objections(self) -> list[Objection]:
        """Also leaves the export with the rules as the writer takes them."""
        export = self._export
        found = table_objections(export)
        for index in self.profile.ends:
            reason = "it is temporary, and an exported rule never ends"
            advice = f"remove it, make it permanent, or {own_block(export)}"
            found.append(Objection(index + 1, reason, advice))
        faults = [
            Objection(first, *fault)
            for route, first in export.carriers().items()
            if route
            for fault in self._routes.faults(route)
        ]
        found += [*faults, *dns_objections(export)]
        refused = {objection.rule_number for objection in found}
        kept: list[tuple[int, Rule]] = []
        for number, rule in enumerate(export.rules, 1):
            if number in refused:
                continue
            try:
                variants = [rule] if export.platform in PHONES else self._programs.variants(rule)
            except UnknownPrograms as error:
                advice = "name the program or its folder, as in process:NAME"
                found.append(Objection(number, str(error), advice))
            else:
                kept += [(number, variant) for variant in variants]
        self._export = replace(export, rules=tuple(rule for _, rule in kept))
        has_sets = all(each.reference in export.sets for each in export.dns.sets)
        if None not in self._export.carriers() and has_sets and not faults:
            if export.engine == "wireguard" and not found:
                self._pin_endpoints()
            # With rules missing, what the writer says of the whole may be untrue.
            is_whole = not found
            for objection in self._writer.objections(self._export):
                if objection.rule_number is not None:
                    found.append(objection._replace(rule_number=kept[objection.rule_number - 1][0]))
                elif is_whole:
                    found.append(objection)
        return sorted(found, key=lambda objection: objection.rule_number or 0)

    def _pin_endpoints(self) -> None:
        addresses = {}
        for host in wireguard_export.endpoints_to_pin(self._export):
            try:
                answers = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
            except OSError:
                continue  # the writer objects
            addresses[host] = str(min(answers, key=lambda answer: answer[0])[4][0])
            self._pinned.append(
                f"{host} is written as {addresses[host]}, to keep it out of its own tunnel;"
                " export again if it moves"
            )
        nodes = dict(self._export.nodes)
        for name, node in nodes.items():
            if isinstance(node, WireGuard):
                peers = (replace(p, host=addresses.get(p.host, p.host)) for p in node.peers)
                nodes[name] = replace(node, peers=tuple(peers))
        self._export = replace(self._export, nodes=nodes)

    def _show(self, objection: Objection) -> str:
        return self._at(objection.rule_number, f"{objection.reason}; {objection.advice}")

    def _at(self, number: int | None, text: str) -> str:
        if number is None:
            return str(Problem(self._config.path, self.profile.mode_line, text))
        line, rule = self.profile.lines[number - 1], self.profile.rules[number - 1]
        return str(Problem(self._config.path, line, f"{rule}: {text}"))

    def _app_warnings(self) -> Iterator[str]:
        if self._export.platform in PHONES:
            return
        engine = TITLES[self._export.engine]
        for number, rule in enumerate(self.profile.rules, 1):
            layers = (each for name in rule.sets for each in self._export.sets[name].layers())
            keys = (*rule.owners, *(key for layer in layers for key in layer.owners))
            if any(key.startswith("app:") for key in keys):
                text = f"{engine} matches one process and does not follow its children"
                yield self._at(number, f"{text}; name those too, or write `process:`")
            for script in self._programs.scripts(rule):
                text = f"{script} is a script, which {engine} sees only as its interpreter"
                yield self._at(number, f"{text}; name the program that it starts")

    def _setting_warnings(self) -> Iterator[str]:
        config, engine = self._config, TITLES[self._export.engine]
        if not self.profile.enabled:
            yield "the profile is disabled, so the export tunnels all but private destinations"
        if config.kill_switch != "off":
            direct = ", and direct traffic flows" if config.kill_switch == "lockdown" else ""
            yield f"the kill switch is not exported: nothing is blocked if {engine} stops{direct}"
        if config.gateway.enabled and not self._export.tun:
            yield "the gateway is on, but this export captures only what uses the proxy; see --tun"


def _profile_for(shared: Profile, engine: Engine) -> Profile:
    profile = replace(shared.engines.get(engine, shared), mode_line=shared.mode_line)
    if profile.enabled:
        return profile
    return Profile(enabled=False, mode_line=shared.mode_line)


def _export_of(
    config: Config, routes: Routes, engine: Engine, platform: Platform, tun: bool
) -> Export:
    profile, loaded = config.active, load_sets(config, {})
    return Export(
        engine=engine,
        platform=platform,
        tun=tun,
        mode=profile.mode,
        rules=profile.rules,
        sets={reference: members for reference, members in loaded.items() if members is not None},
        nodes=config.nodes,
        groups=routes.groups,
        aliases=routes.aliases,
        vias=routes.vias,
        selected=config.selected,
        proxy=config.proxy,
        dns=config.dns,
        sniff="all" if config.gateway.strict else config.gateway.sniff,
    )
