"""Small operations on `Signs`."""

from turnout.apps.discovery.launchers import is_launcher
from turnout.apps.model import Signs
from turnout.core.rules import OwnerIs

NONE = Signs()


def joined(first: Signs, second: Signs) -> Signs:
    return Signs(
        paths=tuple(dict.fromkeys(first.paths + second.paths)),
        folders=tuple(dict.fromkeys(first.folders + second.folders)),
        names=tuple(dict.fromkeys(first.names + second.names)),
        flatpak=first.flatpak or second.flatpak,
        snap=first.snap or second.snap,
        steam=first.steam or second.steam,
    )


def marks_of(signs: Signs) -> list[str]:
    """Each sign as a key that can be looked up."""
    ids = {"flatpak": signs.flatpak, "snap": signs.snap, "steam": signs.steam}
    return [
        *(f"path:{path}" for path in signs.paths + signs.folders),
        *(f"name:{name.casefold()}" for name in signs.names),
        *(f"{kind}:{value}" for kind, value in ids.items() if value),
    ]


def rule_for(identity: str, signs: Signs) -> str | None:
    if signs == NONE:
        return None
    # `app:` also matches by executable name, so an id such as `sh` would take every shell.
    for value in (identity, *signs.paths, *signs.names, signs.flatpak, signs.snap):
        if value and value.isprintable() and not is_launcher(value):
            return str(OwnerIs(f"app:{value}"))
    return None
