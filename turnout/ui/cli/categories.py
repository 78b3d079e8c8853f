"""From category names on the command line to rules for the installed applications."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from turnout.core.errors import BadInput, Failure
from turnout.ui.cli import output

if TYPE_CHECKING:
    from turnout.config.edits import AddRule


def parse_categories(words: Iterable[str]) -> list[str]:
    from turnout.config.presets import parse_category

    try:
        return [parse_category(part) for word in words for part in word.strip(", ").split(",")]
    except ValueError as error:
        raise BadInput(f"a category {error}") from None


def route_categories(categories: Sequence[str], action: str) -> "list[AddRule]":
    from turnout.apps.catalog import Catalog
    from turnout.apps.presets import in_categories, route_apps

    apps = in_categories(Catalog().apps(), categories)
    if unknown := [app.name for app in apps if app.rule is None]:
        output.warn(f"no rule for {', '.join(unknown)}: only the launcher is known")
    if not (routes := route_apps(apps, action)):
        raise Failure(
            f"no installed app to route in {', '.join(categories)}, so nothing was changed; "
            "`turnout apps` shows each one's category"
        )
    return routes
