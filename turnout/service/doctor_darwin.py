"""The doctor's checks on macOS."""

import os
from collections.abc import Iterator

from turnout.service import launchd
from turnout.service.findings import Finding, Subject


def _privileges(subject: Subject) -> Iterator[Finding]:
    if os.geteuid() != 0 and subject.captures and not subject.has_daemon:
        cause = "the gateway and the kill switch need root"
        yield Finding("problem", "privileges", cause, "use sudo, or `sudo turnout service install`")


def _service(subject: Subject) -> Iterator[Finding]:
    if subject.has_daemon or not launchd.JOB_FILE.exists():
        return
    if launchd.is_loaded():
        cause = "launchd has the service, but no daemon answers; the kill switch may be closed"
        fix = f"{launchd.LOG} says why, and `sudo turnout down` opens the network"
        yield Finding("problem", "service", cause, fix)
    else:
        fix = f"`sudo launchctl bootstrap system {launchd.JOB_FILE}` starts it"
        yield Finding("warning", "service", "the service is installed, but stopped", fix)


CHECKS = {"privileges": _privileges, "service": _service}
