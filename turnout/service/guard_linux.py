"""Keeps the kill switch closed at boot, before any link is up, and to the end of a shutdown."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path

from turnout.config.document import Document
from turnout.config.errors import ConfigError
from turnout.config.reader import FALSE_WORDS
from turnout.config.source import read_source
from turnout.core.errors import Failure
from turnout.firewall.boot import is_shutting_down, load_boot_policy
from turnout.firewall.nftables import Nftables
from turnout.firewall.policy import PERSISTENT_TABLE, Guests, Policy
from turnout.firewall.sysctl_linux import open_journal
from turnout.storage.keys import keychain

_WITHOUT_LAN = Policy(kill_switch=True, guests=Guests(bridges=True))


def close_at_boot(config: Path, state: Path) -> Iterator[str]:
    is_on, policy = yield from _saved_switch(config, state)
    if is_on:
        yield from _close(policy, state)
    else:
        yield "The kill switch is off."
    from turnout.tun import routes_linux  # only now, since it is slow to load

    routes_linux.unblock()  # a soft reboot keeps the kernel's routes


def hold_at_shutdown(config: Path, state: Path) -> Iterator[str]:
    """Backs a closed kill switch with routes, since `nftables.service` flushes it as it stops."""
    if not is_shutting_down():
        return
    with contextlib.closing(Nftables()) as firewall:
        if PERSISTENT_TABLE not in firewall.tables():
            return
    is_on, policy = yield from _saved_switch(config, state)
    if is_on:
        from turnout.tun import routes_linux

        routes_linux.unblock()
        routes_linux.block((policy or _WITHOUT_LAN).private)
        yield "The kill switch stays closed until the machine is down."


def _saved_switch(config: Path, state: Path) -> Generator[str, None, tuple[bool, Policy | None]]:
    """Returns whether the switch is on, and the saved policy.

    The policy stands in for a configuration that does not load, or that lacks its key.
    """
    policy, was_on = None, True
    try:
        policy = load_boot_policy(state)
        was_on = policy is not None
    except Failure as error:
        yield str(error)
    keychain.may_ask = False  # there is neither a keyring nor anyone to type
    wanted = _switch_is_on(config)
    return was_on if wanted is None else wanted, policy


def _close(policy: Policy | None, state: Path) -> Iterator[str]:
    with contextlib.closing(Nftables()) as firewall:
        if firewall.tables():
            yield "Turnout's firewall is already in place."
            return
        try:
            open_journal(state).begin()
        except Failure as error:  # a full disk is no reason to leak
            yield str(error)
        if policy is not None:
            try:
                firewall.apply(policy, {})
            except (Failure, ValueError) as error:
                yield f"The saved policy cannot be applied: {error}"
            else:
                yield "Closed the kill switch."
                return
        firewall.apply(_WITHOUT_LAN, {})
        yield "Closed the kill switch, to the LAN as well: there is no saved policy to go by."


def _switch_is_on(config: Path) -> bool | None:
    """Reads only two keys, so that a mistake in another does not matter. None: cannot tell."""
    if not config.exists():
        return None
    try:
        document = Document(read_source(config).text, config)
        value = document.get(["kill_switch"])
        if value is None or value.null:
            value = document.get(["gateway", "enabled"])
    except ConfigError:
        return None
    if value is None or value.null:
        return False
    return not (isinstance(value.data, str) and value.data.strip().lower() in FALSE_WORDS)
