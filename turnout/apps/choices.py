"""What an application picker shows, and the edits for what was picked. It needs no daemon."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from turnout.apps.model import App
from turnout.apps.presets import all_presets, route_app, rule_text
from turnout.apps.rule_index import RuleIndex
from turnout.config.edits import AddRule, Edit, EditRequest, ReplaceRules, SetMode
from turnout.config.errors import StaleRevision
from turnout.config.model import Config, Profile
from turnout.core.app_choices import AppEntry, AppRoutes, Apps
from turnout.core.errors import BadInput
from turnout.core.grammar import RuleError, parse_rule
from turnout.core.verdict import Mode


def apps_of(
    config: Config,
    apps: Sequence[App],
    favourites: Collection[str] = (),
    warnings: Iterable[str] = (),
) -> Apps:
    """`apps` is a `Catalog.listing`. A program that only a rule names is listed too."""
    profile, starred = config.active, set(favourites)
    index = RuleIndex(profile, apps)
    entries = [
        AppEntry(
            id=app.id,
            name=app.name,
            category=app.category,
            has_icon=app.icon is not None,
            last_used=app.last_used,
            running=app.running,
            favourite=app.id in starred,
            routable=app.rule is not None,
            action=index.action(app),
            note=index.note(app),
        )
        for app in index.apps.values()
        if not app.hidden or app.running or app.id in starred or index.own(app)
    ]
    return Apps(
        revision=config.revision,
        mode=profile.mode,
        enabled=profile.enabled,
        apps=entries,
        presets={name: list(listed) for name, listed in all_presets(config.presets).items()},
        warnings=list(warnings),
    )


def edits_for(config: Config, apps: Sequence[App], wanted: AppRoutes) -> EditRequest:
    """The edits restate the rules of `config`, so they are tied to its revision."""
    if wanted.revision not in (None, config.revision):
        raise StaleRevision(f"{config.path} has changed since it was read; nothing was edited")
    profile = config.active
    index = RuleIndex(profile, apps)
    edits: list[Edit] = []
    dropped: set[str] = set()
    placed: dict[str, tuple[int, str]] = {}  # by condition: the index to go before, and the rule
    for identity, action in wanted.routes.items():
        if (app := index.apps.get(identity)) is None:
            raise BadInput(f"there is no application {identity!r}; refresh the list")
        own = index.own(app)
        dropped.update(profile.rules[at].text for at in own)
        if action is None:
            continue
        if app.rule is None:
            raise BadInput(f"{app.name} cannot have a rule: only its launcher is known")
        edit = route_app(app.rule, action := _checked(action))
        placed[app.rule] = min([index.place_for(app, action), *own]), _text_of(edit, app)
        if own and profile.rules[own[0]].condition_text == edit.replaces:
            edits.append(edit)  # so that a comment beside it stays
    edits += _restated(profile, dropped, placed.values(), wanted.mode or profile.mode)
    return EditRequest(edits, config.revision)


def _checked(action: str) -> str:
    with contextlib.suppress(RuleError):
        if parsed := parse_rule(f"tcp -> {action}").action:
            return parsed
    raise BadInput(f"{action!r} is not direct, block, tunnel or a node's name")


def _text_of(edit: AddRule, app: App) -> str:
    try:
        return rule_text(edit)
    except RuleError as error:
        raise BadInput(f"{app.name} cannot have a rule: {error}") from None


def _restated(
    profile: Profile, dropped: Collection[str], placed: Iterable[tuple[int, str]], mode: Mode
) -> list[Edit]:
    ahead_of: dict[int, list[str]] = defaultdict(list)
    for at, text in placed:
        ahead_of[at].append(text)
    texts: list[str] = []
    renewals: list[Edit] = []
    now = time.time()
    for at, rule in enumerate(profile.rules):
        texts += ahead_of[at]
        end, action = profile.ends.get(at), rule.action_in(profile.mode)
        if rule.text in dropped or (end is not None and end <= now):
            continue
        if rule.action_in(mode) == action:
            texts.append(rule.text)
        elif end is None:  # it names no action, and would turn around with the mode
            texts.append(replace(rule, action=action).text)
        else:  # respelled in the list, it would become permanent if it ended meanwhile
            texts.append(rule.text)
            renewals.append(AddRule(rule.condition_text, action, len(texts), end - now))
    texts += ahead_of[len(profile.rules)]
    return [ReplaceRules(texts), *renewals, *([SetMode(mode)] if mode != profile.mode else [])]
