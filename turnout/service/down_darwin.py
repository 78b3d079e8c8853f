"""What `turnout down` finds and undoes on macOS."""

import os
from pathlib import Path

from turnout.core.errors import Failure
from turnout.service import launchd
from turnout.storage.paths import SYSTEM_STATE
from turnout.tun.restore_darwin import open_journal, restore


def stop_service(state: Path) -> bool:
    """Signalled directly, the service's daemon would only be started again."""
    if os.geteuid() == 0:
        return launchd.unload()
    if state == SYSTEM_STATE and launchd.is_loaded():
        raise Failure("stopping the service needs root. Run it with sudo")
    return False


def undo(state: Path) -> bool:
    """False if this user could not have changed anything, nor can look."""
    journal = open_journal(state)
    if os.geteuid() != 0:
        if journal.exists:
            raise Failure("putting the network back needs root. Run it with sudo")
        return False
    restore(journal)
    # The service was stopped too, and leaves its kill switch closed.
    if state != SYSTEM_STATE and (of_service := open_journal(SYSTEM_STATE)).exists:
        restore(of_service)
    return True
