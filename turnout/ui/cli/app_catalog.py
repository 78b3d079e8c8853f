"""The installed applications, for a front end that finds them by itself."""

import os
from typing import TYPE_CHECKING

from turnout.config.paths import state_dir

if TYPE_CHECKING:
    from turnout.apps.catalog import Catalog


def cached_catalog() -> "Catalog":
    """Keeps its cache in the state folder, but leaves creating that to the daemon."""
    from turnout.apps.catalog import Catalog

    state = state_dir()
    return Catalog(state / "apps.cache" if os.path.isdir(state) else None)
