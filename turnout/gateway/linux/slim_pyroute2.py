"""Imports pyroute2's routing socket without the rest, which takes as much memory again."""

import importlib
import importlib.util
import sys


def prepare() -> None:
    """Skips the package's `__init__`. Any name but `IPRoute` must come from its own module."""
    if "pyroute2" in sys.modules or (spec := importlib.util.find_spec("pyroute2")) is None:
        return
    package = sys.modules["pyroute2"] = importlib.util.module_from_spec(spec)
    vars(package)["IPRoute"] = importlib.import_module("pyroute2.iproute").IPRoute
