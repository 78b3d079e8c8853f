"""Undoes every system change. It needs no daemon and no configuration, and may be repeated."""

from collections.abc import Callable
from pathlib import Path

from turnout.core.errors import Failure
from turnout.dns import services_darwin
from turnout.firewall import pf
from turnout.firewall.journal import Journal
from turnout.tun import routes_darwin
from turnout.tun.system_darwin import Mac

_BOOT = "boot"


def open_journal(state: Path) -> Journal:
    """Not scoped by boot, since the DNS servers of a service outlast one."""
    return Journal(state, "macOS")


def enter_boot(journal: Journal, mac: Mac) -> None:
    """Forgets the changes that a restart of the machine has undone."""
    boot = mac.run("sysctl", "-n", "kern.bootsessionuuid").strip()
    if journal.settings.get(_BOOT, boot) != boot:
        journal.forget([key for key in journal.settings if not key.startswith(services_darwin.KEY)])
    journal.remember({_BOOT: boot})


def restore(journal: Journal, mac: Mac | None = None, keep_guard: bool = False) -> None:
    """Blocks. The utun and its routes have gone with whoever held them."""
    mac = mac or Mac()
    run = mac.run
    steps: list[Callable[[], None]] = [
        lambda: enter_boot(journal, mac) if journal.exists else None,
        lambda: services_darwin.release(run, journal),
        lambda: routes_darwin.scope_defaults(run, journal, routes_darwin.survey(run), wanted=False),
        lambda: None if keep_guard else pf.restore(journal),
    ]
    failures = []
    for step in steps:  # one that fails must not leave the others undone
        try:
            step()
        except Failure as failure:
            failures.append(str(failure))
    if failures:
        raise Failure("; ".join(failures))
    if not keep_guard:
        journal.end()
