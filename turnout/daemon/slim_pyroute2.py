"""Imports pyroute2's routing socket without the rest, which takes as much memory again."""

import importlib
import importlib.util
import sys


def prepare() -> None:
    """Puts off the package's `__init__` until a name other than `IPRoute` is asked of it."""
    if "pyroute2" in sys.modules or (spec := importlib.util.find_spec("pyroute2")) is None:
        return
    package = sys.modules["pyroute2"] = importlib.util.module_from_spec(spec)
    routing = importlib.import_module("pyroute2.iproute")

    def load_the_rest(name: str) -> object:
        if not name.startswith("__") and vars(package).pop("__getattr__", None) and spec.loader:
            spec.loader.exec_module(package)
            return getattr(package, name)
        raise AttributeError(f"module 'pyroute2' has no attribute {name!r}")

    vars(package).update(IPRoute=routing.IPRoute, __getattr__=load_the_rest)
