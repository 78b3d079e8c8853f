"""Installs and removes the systemd service. Each step is reported once it is done."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterator
from importlib import util
from pathlib import Path

from turnout.config.errors import ConfigError
from turnout.config.files import write_atomically
from turnout.config.model import Config
from turnout.config.private import is_encrypted
from turnout.config.trust import untrusted
from turnout.core.errors import Failure
from turnout.dns.resolved_linux import flush_caches
from turnout.engines import xray
from turnout.nodes.model import EngineNode
from turnout.system import adoption, down_linux, program_copy, systemd
from turnout.system.down import take_down
from turnout.system.layout import (
    COMMAND_LINK,
    ENABLING_LINK,
    GUARD,
    PROGRAM,
    PROGRAM_FOLDER,
    SERVICE,
    UNIT_FOLDER,
    Layout,
)


def install(layout: Layout, chosen: Path | None, replace_config: bool) -> Iterator[str]:
    """Everything that can be refused is checked before the first change."""
    _require_root("install")
    os.umask(0o022)
    user, target = adoption.invoking_user(layout), layout.config
    origin = _origin(target, chosen, user.config, replace_config)
    adopted = adoption.prepare(origin, target, user)
    interpreter = program_copy.trusted_interpreter()
    program, units = layout.at(PROGRAM_FOLDER), layout.at(UNIT_FOLDER)
    if not layout.staged and (problems := untrusted([program, target, layout.state, units])):
        raise Failure(f"others could take over the service: {'; '.join(problems)}")
    if program.exists() and any(program.iterdir()) and not _holds_our_copy(program):
        raise Failure(f"{program} holds something else; move it away first")
    managed = not layout.staged and systemd.is_running()
    running = down_linux.gateway_pid() if managed else None
    if running and systemd.systemctl("show", "-P", "MainPID", SERVICE) != str(running):
        raise Failure(f"another Turnout is running (pid {running}); stop it first")

    program_copy.install_program(program, interpreter)
    yield f"Copied the program to {program}."
    yield _link_command(layout.at(COMMAND_LINK))
    if origin != target and target.exists():
        yield f"Kept the service's earlier configuration as {adoption.set_aside(target)}."
    notes = adoption.write(adopted, target, layout.state)
    if origin == target:
        yield f"Kept {target}; --replace-config takes yours instead."
    elif origin.exists():
        yield f"Adopted {origin} as {target}, which commands use from now on."
    else:
        yield f"Wrote a starter configuration to {target}."
    for name, path in adopted.files.items():
        yield f"Copied {path} to {target.parent / name}."
    yield from notes
    if user.uid:
        yield f"{user.name} is in control.users, and can steer the service without sudo."
    for engine in _missing_engines(adopted.config):
        yield f"The service will not find {engine}: put `{engine.lower()}` in /usr/local/bin."
    enabling = layout.at(ENABLING_LINK)
    enabling.parent.mkdir(parents=True, exist_ok=True)
    for name, text in systemd.units(interpreter).items():
        write_atomically(units / name, text.encode(), 0o644)
    enabling.unlink(missing_ok=True)
    enabling.symlink_to(UNIT_FOLDER / SERVICE)
    yield f"Wrote {SERVICE} and {GUARD} to {units}, and enabled them."
    if not managed:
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


def uninstall(layout: Layout) -> Iterator[str]:
    """The program goes last, so that a run that was cut short can be repeated."""
    _require_root("uninstall")
    units, program = layout.at(UNIT_FOLDER), layout.at(PROGRAM_FOLDER)
    present = [name for name in (SERVICE, GUARD) if os.path.lexists(units / name)]
    if not (present or _holds_our_copy(program)):
        yield "The service is not installed."
        return
    managed = not layout.staged and systemd.is_running()
    if managed and present:
        systemd.systemctl("stop", *present)
        with contextlib.suppress(Failure):  # unless one had failed, there is nothing to reset
            systemd.systemctl("reset-failed", *present)
        yield f"Stopped {SERVICE}."
    if not layout.staged:
        take_down(layout.state)
        asyncio.run(flush_caches())
        yield "Put the network back as it was."
    if (folder := layout.config.parent).is_dir():
        kept = adoption.hand_back(folder, adoption.invoking_user(layout))
        yield f"The service's configuration is now in {kept}."
        if key_file := adoption.hand_back_key(layout.config, kept):
            yield f"Its key is now {key_file}: keep it apart from the configuration."
    link = layout.at(COMMAND_LINK)
    for path in (
        layout.at(ENABLING_LINK),
        *(units / f"{name}{suffix}" for name in (SERVICE, GUARD) for suffix in ("", ".d")),
        folder,
        layout.state,
        *([link] if _is_our_link(link) else []),
        *([program] if _holds_our_copy(program) else []),
    ):
        if os.path.lexists(path):
            _remove(path)
            yield f"Removed {path}."
    if managed:
        systemd.systemctl("daemon-reload")


def _origin(target: Path, chosen: Path | None, usual: Path, replace_config: bool) -> Path:
    """The configuration that the service is to run."""
    if chosen is not None and not chosen.exists():
        raise ConfigError.at(chosen, None, "no such file")
    if not (target.exists() or is_encrypted(target)):
        return chosen or usual
    if chosen is None and not replace_config:
        return target
    origin = chosen or usual
    if not origin.exists():
        raise ConfigError.at(origin, None, "no such file")
    if target.exists() and origin.samefile(target):
        return target
    if not replace_config:
        raise Failure(f"{target} exists; --replace-config puts {origin} in its place")
    return origin


def _link_command(link: Path) -> str:
    if not _is_our_link(link):
        if os.path.lexists(link):
            return f"Left {link} alone, as it is not the service's; {PROGRAM} is."
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(PROGRAM)
    return f"Linked {link} to it."


def _is_our_link(link: Path) -> bool:
    return link.is_symlink() and link.readlink() == PROGRAM


def _holds_our_copy(folder: Path) -> bool:
    return (folder / program_copy.STAMP).is_file()


def _missing_engines(config: Config) -> list[str]:
    nodes = (node for node in config.nodes.values() if isinstance(node, EngineNode))
    needed = {"sing-box" if xray.objection(node) else "Xray" for node in nodes}
    if util.find_spec("xray"):
        needed.discard("Xray")
    return [n for n in sorted(needed) if not shutil.which(n.lower(), path=systemd.SERVICE_PATH)]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _require_root(verb: str) -> None:
    if os.geteuid() != 0:
        raise Failure(f"this needs root: run `sudo turnout service {verb}`")
