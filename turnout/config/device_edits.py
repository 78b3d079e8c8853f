"""Edits that name a device or forget it."""

from turnout.config import edits
from turnout.config.devices import bad_name, parse_id, with_tests
from turnout.config.draft import Draft
from turnout.config.loader import no_such
from turnout.config.profiles import read_rule
from turnout.config.reader import Reader
from turnout.config.rule_edits import refuse_if_used
from turnout.config.tree import show_key
from turnout.core.conditions import is_device_name
from turnout.core.rules import DeviceIs


def put(draft: Draft, edit: edits.SetDevice) -> None:
    name, old, known = edit.name.strip(), edit.replaces, draft.scope().devices
    if not is_device_name(name):
        raise draft.refusal(bad_name(name))
    ids = list(dict.fromkeys(_parse_id(draft, each) for each in edit.ids))
    if not ids:
        raise draft.refusal(f"device {name} needs a MAC, an address or a network")
    if old is not None and old not in known:
        raise draft.refusal(no_such("device", old, known))
    if name in known and name != old and not set(known[name]) <= set(ids):
        raise draft.refusal(f"another device is already named {name}: pick another name")
    if known.get(name) != tuple(ids):
        draft.set(["devices", name], ids[0] if len(ids) == 1 else [*ids])
    if old is not None and old != name:
        draft.document.delete(["devices", old])
        _rename_in_rules(draft, old, name)
    draft.report(f"Named {', '.join(ids)} {name}", lambda _: f"rules can say {DeviceIs(name)}")


def remove(draft: Draft, name: str) -> None:
    if name not in (known := draft.entries(["devices"])):
        raise draft.refusal(no_such("device", name, known))
    refuse_if_used(draft, f"device {name}", lambda rule: DeviceIs(name) in rule.devices, "remove")
    draft.document.delete(["devices", name])
    draft.report(f"Forgot the name {name}", lambda _: "no rule uses it")


def _parse_id(draft: Draft, text: str) -> str:
    try:
        return parse_id(text)
    except ValueError as error:
        raise draft.refusal(f"{show_key(text)} {error}") from None


def _rename_in_rules(draft: Draft, old: str, new: str) -> None:
    before, after = DeviceIs(old), DeviceIs(new)
    for keys in draft.rule_lists():
        for at, item in enumerate(draft.rule_items(keys)):
            rule = read_rule(Reader(draft.path), item)
            if rule is not None and before in rule.devices:
                text = with_tests(rule, lambda test: after if test == before else test).text
                if isinstance(item.data, dict) and "value" in item.data:
                    draft.set([*keys, at, "value"], text)
                else:
                    draft.document.set_items(keys, {at: text})
