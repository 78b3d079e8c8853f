"""Edits that name a network or forget it."""

from turnout.config import edits
from turnout.config.document import Data
from turnout.config.draft import Draft
from turnout.config.loader import no_such
from turnout.config.networks import name_fault, parse_mac, parse_ssid
from turnout.config.rule_edits import refuse_if_used
from turnout.core.circumstances import networks_in


def put(draft: Draft, edit: edits.SetNetwork) -> None:
    name = edit.name.strip()
    if fault := name_fault(name):
        raise draft.refusal(fault)
    entry: dict[str, Data] = {}
    try:
        if macs := list(dict.fromkeys(map(parse_mac, edit.gateway_mac))):
            entry["gateway_mac"] = macs[0] if len(macs) == 1 else [*macs]
        if edit.ssid is not None:
            entry["ssid"] = parse_ssid(edit.ssid)
    except ValueError as error:
        raise draft.refusal(f"what identifies a network {error}") from None
    if not entry:
        raise draft.refusal(f"network {name} needs its router's MAC or a Wi-Fi name")
    if old := draft.entries(["networks"]).get(name):
        if not edit.replace:
            cause = f"there is already a network named {name}: pick another name, or replace it"
            raise draft.refusal(cause, old.key_line)
        draft.document.delete(["networks", name])
    draft.set(["networks", name], entry)
    draft.report(f"Named the network {name}", lambda _: f"rules can say network:{name}")


def remove(draft: Draft, name: str) -> None:
    if name not in (known := draft.entries(["networks"])):
        raise draft.refusal(no_such("network", name, known))
    refuse_if_used(
        draft, f"network {name}", lambda rule: name in networks_in(rule.condition), "remove"
    )
    draft.document.delete(["networks", name])
    draft.report(f"Forgot the network {name}", lambda _: "no rule used it")
