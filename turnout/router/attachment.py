"""Finds out which network the machine is on."""

import sys

from turnout.core.networks import Attachment


def identify() -> Attachment:
    """It blocks, and needs a thread with no uvloop."""
    if sys.platform != "linux":
        return Attachment(problem="networks can be identified only on Linux")
    from turnout.router import attachment_linux

    return attachment_linux.identify()
