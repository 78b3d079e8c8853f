"""Which of the capabilities that the gateway needs this process has."""

from turnout.core.errors import NeedsRoot
from turnout.privileges.capabilities_linux import Cap, effective_of


def missing_capabilities() -> list[str]:
    held = effective_of()
    return [f"CAP_{needed.name}" for needed in (Cap.NET_ADMIN, Cap.NET_RAW) if needed not in held]


def require_privileges(purpose: str) -> None:
    if missing := missing_capabilities():
        raise NeedsRoot(f"{purpose} needs root: {' and '.join(missing)} missing. Run it with sudo")
