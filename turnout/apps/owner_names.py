"""Programs that are known by name alone."""

import re

from turnout.apps.process_arguments import is_interpreter
from turnout.apps.process_model import Program

# Grouped, because a browser is often a script that starts a binary with another name.
_BROWSERS = {
    "firefox": "firefox org.mozilla.firefox",
    "librewolf": "librewolf io.gitlab.librewolf-community",
    "waterfox": "waterfox",
    "floorp": "floorp",
    "zen": "zen app.zen_browser.zen",
    "palemoon": "palemoon",
    "seamonkey": "seamonkey",
    "chrome": "chrome google-chrome chromium ungoogled-chromium com.google.chrome "
    "org.chromium.chromium",
    "brave": "brave com.brave.browser",
    "edge": "msedge microsoft-edge com.microsoft.edge",
    "opera": "opera",
    "vivaldi": "vivaldi",
    "epiphany": "epiphany org.gnome.epiphany",
    "falkon": "falkon",
    "konqueror": "konqueror",
    "qutebrowser": "qutebrowser",
    "midori": "midori",
    "mullvad": "mullvadbrowser mullvad-browser",
}
_FAMILIES = {name: family for family, names in _BROWSERS.items() for name in names.split()}
_EDITION = re.compile(
    r"([-.](bin|browser|esr|stable|beta|dev|unstable|nightly|real|exe|wrapped))+$"
)
_WRAPPERS = frozenset({"env", "bwrap", "flatpak", "snap", "snap-confine", "snap-exec", "firejail"})

RESOLVER_USERS = (
    "systemd-resolve",
    "nscd",
    "dnsmasq",
    "unbound",
    "bind",
    "named",
    "_dnscrypt-proxy",
    "_mdnsresponder",
)
RESOLVERS = frozenset(
    {
        "systemd-resolved",
        "nscd",
        "nsncd",
        "dnsmasq",
        "unbound",
        "named",
        "kresd",
        "pdns_recursor",
        "stubby",
        "dnscrypt-proxy",
        "connmand",
        "tailscaled",
        "dockerd",
        "aardvark-dns",
        "coredns",
        "pihole-FTL",
        "AdGuardHome",
        "mDNSResponder",
    }
)
# One binary behind many links: the link's target says nothing about the program.
MULTI_CALL = frozenset({"snap", "flatpak", "busybox", "toybox", "coreutils", "firejail"})


def browser_family(program: Program) -> str | None:
    for name in (*sorted(program.names), program.short_name, program.flatpak or ""):
        name = name.lower().lstrip(".")
        if family := _FAMILIES.get(name) or _FAMILIES.get(_EDITION.sub("", name)):
            return family
    return None


def is_wrapper(program: Program) -> bool:
    name = program.executable.rpartition("/")[2]
    return name in _WRAPPERS or is_interpreter(name)
