"""The service under systemd."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

from turnout.config.files import write_atomically
from turnout.core.errors import Failure
from turnout.dns.resolved_linux import flush_caches
from turnout.system import down_linux, launcher_linux, program_copy, systemd
from turnout.system.down import take_down
from turnout.system.layout import ENABLING_LINK, GUARD, SERVICE, UNIT_FOLDER, Layout


class Systemd:
    config_folder = ".config/turnout"
    search_path = systemd.SERVICE_PATH

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._is_managed = not layout.staged and systemd.is_running()
        self.folder = layout.at(UNIT_FOLDER)
        self.files = [
            layout.at(ENABLING_LINK),
            *(self.folder / f"{name}{end}" for name in (SERVICE, GUARD) for end in ("", ".d")),
            *launcher_linux.files(layout),
        ]

    def is_installed(self) -> bool:
        return bool(self._present())

    def rival_pid(self) -> int | None:
        running = down_linux.gateway_pid() if self._is_managed else None
        if running and systemd.systemctl("show", "-P", "MainPID", SERVICE) != str(running):
            return running
        return None

    def enable(self) -> Iterator[str]:
        layout = self._layout
        enabling = layout.at(ENABLING_LINK)
        enabling.parent.mkdir(parents=True, exist_ok=True)
        for name, text in systemd.units(program_copy.base_interpreter()).items():
            write_atomically(self.folder / name, text.encode(), 0o644)
        enabling.unlink(missing_ok=True)
        enabling.symlink_to(UNIT_FOLDER / SERVICE)
        yield f"Wrote {SERVICE} and {GUARD} to {self.folder}, and enabled them."
        yield launcher_linux.install(layout)
        if not self._is_managed:
            yield f"Started nothing: {'--root was given' if layout.staged else 'no systemd runs'}."
            return
        systemd.systemctl("daemon-reload")
        try:
            systemd.systemctl("restart", SERVICE)
        except Failure as error:
            raise Failure(
                f"{error}\nThe kill switch may be closed. `sudo turnout doctor` and `journalctl -u "
                "turnout` say why it failed, and `sudo turnout down` opens the network"
            ) from None
        yield f"Started {SERVICE}."

    def stop(self) -> Iterator[str]:
        if self._is_managed and (present := self._present()):
            systemd.systemctl("stop", *present)
            with contextlib.suppress(Failure):  # unless one had failed, there is nothing to reset
                systemd.systemctl("reset-failed", *present)
            yield f"Stopped {SERVICE}."
        if not self._layout.staged:
            take_down(self._layout.state)
            asyncio.run(flush_caches())
            yield "Put the network back as it was."

    def forget(self) -> None:
        if self._is_managed:
            systemd.systemctl("daemon-reload")

    def _present(self) -> list[str]:
        return [name for name in (SERVICE, GUARD) if os.path.lexists(self.folder / name)]
