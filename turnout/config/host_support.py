"""Refuses the gateway and the kill switch on a system that has neither."""

import re
import sys

from turnout.config.errors import ConfigError
from turnout.config.model import Config
from turnout.config.source import read_source
from turnout.core.errors import BadInput, Failure

HAS_HOST = sys.platform != "win32"


def unsupported(feature: str) -> str:
    return (
        f"{feature} is not available on Windows. Use the proxy ports, or capture the whole machine"
        " with the config from `turnout export sing-box --platform windows --tun`"
    )


def require_host_support(config: Config) -> None:
    """Not a part of loading, since such a file can still be exported and edited."""
    if HAS_HOST:
        return
    for key, feature, is_on in (
        ("gateway", "the gateway", config.gateway.enabled),
        ("kill_switch", "the kill switch", config.kill_switch != "off"),
    ):
        if is_on:
            raise ConfigError.at(config.path, _line_of(key, config), unsupported(feature))


def _line_of(key: str, config: Config) -> int | None:
    try:
        text = read_source(config.path).text
    except (BadInput, Failure):
        return None
    found = re.search(rf"""^["']?{key}["']? *:""", text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else None
