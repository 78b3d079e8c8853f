"""The entry point of the `turnout` command."""

import atexit
import gc
from typing import NoReturn


def main() -> NoReturn:
    # Modules are no garbage, and searching them for some, as they load and again at the exit, would
    # be a quarter of a short command's time.
    gc.disable()
    from turnout.ui.cli import root

    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
    root.run()
