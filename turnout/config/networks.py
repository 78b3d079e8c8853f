"""Reads `networks`, and works out the circumstances that the rules are applied in."""

import sys
import time
from datetime import datetime

from turnout.config.model import Config
from turnout.config.reader import Reader
from turnout.config.tree import Value, show_key
from turnout.core.circumstances import Circumstances, networks_in
from turnout.core.conditions import LIST_NAME, parse_source
from turnout.core.networks import UNIDENTIFIED, Attachment, NamedNetwork
from turnout.core.rules import MacIs

MAX_SSID_BYTES = 32


def read_networks(reader: Reader, value: Value | None) -> dict[str, NamedNetwork]:
    networks = {}
    for name, entry in reader.mapping(value, "networks").items():
        label = f"networks.{show_key(name)}"
        keys = reader.section(entry, label, ("gateway_mac", "ssid"))
        problems = len(reader.problems)
        network = networks[name] = NamedNetwork(
            reader.each(keys.get("gateway_mac"), f"{label}.gateway_mac", parse_mac),
            reader.scalar(keys.get("ssid"), f"{label}.ssid", parse_ssid, None),
        )
        if fault := name_fault(name):
            reader.note(entry.key_line, fault)
        elif network == NamedNetwork() and problems == len(reader.problems):
            reader.note(entry.key_line, f"network {name} needs a gateway_mac, an ssid or both")
    return networks


def name_fault(name: str) -> str | None:
    if LIST_NAME.fullmatch(name) and name.lower() not in ("tcp", "udp"):
        return None
    return f"{show_key(name)} cannot name a network: use one word, such as home or work-2"


def parse_mac(text: str) -> str:
    try:
        if isinstance(source := parse_source(text.strip()), MacIs):
            return source.mac
    except ValueError:
        pass
    raise ValueError("must be a MAC such as aa:bb:cc:00:11:01")


def parse_ssid(text: str) -> str:
    if not 0 < len(text.encode(errors="replace")) <= MAX_SSID_BYTES:
        raise ValueError(f"must be a Wi-Fi name of 1 to {MAX_SSID_BYTES} bytes")
    return text


def networks_used(config: Config) -> list[str]:
    """The names that the rules in use test."""
    rules = config.active.rules if config.active.enabled else ()
    return list(dict.fromkeys(name for rule in rules for name in networks_in(rule.condition)))


def local_time() -> datetime:
    if sys.platform != "win32":
        time.tzset()  # or the C library keeps the time zone that the process started in
    return datetime.now()


def circumstances_of(config: Config, attachment: Attachment = UNIDENTIFIED) -> Circumstances:
    truths = {name: network.holds(attachment) for name, network in config.networks.items()}
    return Circumstances(local_time(), {n: on for n, on in truths.items() if on is not None})
