"""What the doctor reports, and what its checks have to go on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from turnout.config.model import Config
from turnout.control.messages import Finding, Status

__all__ = ["Finding", "Level", "Subject", "problem_if"]

Level = Literal["problem", "warning"]


@dataclass(frozen=True, slots=True)
class Subject:
    config: Config  # the defaults, when the file does not load
    state: Path
    status: Status | None
    has_daemon: bool  # also one that does not answer this user

    @property
    def captures(self) -> bool:
        """Whether the gateway or the kill switch is wanted."""
        settings = [(self.config.gateway.enabled, str(self.config.kill_switch))]
        if self.status:
            settings.append((self.status.gateway, self.status.kill_switch))
        return any(gateway or switch != "off" for gateway, switch in settings)


def problem_if(in_the_way: object) -> Level:
    return "problem" if in_the_way else "warning"
