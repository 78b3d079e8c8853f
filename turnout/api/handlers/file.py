"""The configuration file as a whole: its text, its undoing, its checks and its encryption."""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import TypeVar

import msgspec

from turnout.api.handlers import Call, handles
from turnout.api.server import Denied, user_at
from turnout.config.edits import UndoRequest
from turnout.config.revision import revision_of
from turnout.config.source import read_leniently
from turnout.control import routes, transport
from turnout.control.messages import (
    MAX_EDITED_BYTES,
    Applied,
    CheckReport,
    CheckRequest,
    ConfigText,
    DoctorReport,
    KeyMessage,
    NewConfigText,
    UndoPreview,
    UnsavedText,
)
from turnout.control.routes import Nothing
from turnout.core import heap
from turnout.core.errors import BadInput, Failure
from turnout.storage.keys import keychain
from turnout.storage.paths import state_dir
from turnout.storage.private import config_header, read_private, write_private
from turnout.storage.sealing import Key, header_of

log = logging.getLogger(__name__)

Report = TypeVar("Report")

COMMAND_SECONDS = 600  # only against a hang

# The daemon's module path, and never the current folder.
_PROGRAM = (
    "import os, sys; sys.path[:] = sys.argv.pop(1).split(os.pathsep); "
    "import runpy; runpy.run_module('turnout', run_name='__main__')"
)


@handles(routes.CONFIG)
async def read_text(call: Call, _: Nothing) -> ConfigText:
    from turnout.config.redaction import Redacted

    path, unsaved = call.daemon.config.path, _unsaved_file(call)

    def read() -> ConfigText:
        text = read_leniently(path).text
        if len(text.encode()) > MAX_EDITED_BYTES:
            raise Failure(
                f"{path} is too large to edit through the daemon (over {MAX_EDITED_BYTES:,} "
                "bytes): use `sudo turnout config edit`"
            )
        answer = ConfigText(text=Redacted(text, path).text, revision=revision_of(text))
        if unsaved.exists():
            answer.unsaved = read_private(unsaved).decode(errors="replace")
        return answer

    heap.trim_soon()
    return await asyncio.to_thread(read)


@handles(routes.SAVE_CONFIG)
async def save_text(call: Call, new: NewConfigText) -> Applied:
    return await call.daemon.rewrite(new.text, new.revision)


@handles(routes.NEXT_UNDO)
async def next_undo(call: Call, _: Nothing) -> UndoPreview:
    from turnout.control.undo import preview_undo

    heap.trim_soon()
    return await asyncio.to_thread(preview_undo, call.daemon.config.path, call.daemon.config)


@handles(routes.UNDO)
async def undo(call: Call, request: UndoRequest) -> Applied:
    return await call.daemon.undo(request, _is_owner(call))


def _is_owner(call: Call) -> bool:
    if call.pairing:
        return False
    user = user_at(call.connection)
    if user is None:  # on Windows, only the owner can read the token that admits a local caller
        return sys.platform == "win32" and call.connection.getpeername()[0] == "127.0.0.1"
    return transport.may_control(user, users=())


@handles(routes.KEEP_UNSAVED)
async def keep_unsaved(call: Call, unsaved: UnsavedText) -> Nothing:
    if unsaved.text is None:
        _unsaved_file(call).unlink(missing_ok=True)
    else:
        await asyncio.to_thread(write_private, _unsaved_file(call), unsaved.text.encode())
    return Nothing()


def _unsaved_file(call: Call) -> Path:
    return state_dir() / f"unsaved-{user_at(call.connection) or 0}.yaml"


@handles(routes.CHECK_CONFIG)
async def check(call: Call, request: CheckRequest) -> CheckReport:
    options = [f"--{name}={value}" for name, value in msgspec.to_builtins(request).items() if value]
    return await _report_of(call, ["check", *options], CheckReport)


@handles(routes.DOCTOR)
async def doctor(call: Call, _: Nothing) -> DoctorReport:
    return await _report_of(call, ["doctor"], DoctorReport)


async def _report_of(call: Call, command: list[str], kind: type[Report]) -> Report:
    """Runs the command with the daemon's rights and its view of the files.

    It runs in a child, because libnftables is not safe on two threads and can end its process.
    """
    path, user = call.daemon.config.path, user_at(call.connection)
    # SUDO_UID makes it count the caller's own applications as installed.
    variables = {"TURNOUT_CONFIG": str(path), "TURNOUT_STATE": str(state_dir())}
    environment = os.environ | variables | ({"SUDO_UID": str(user)} if user else {})
    modules = os.pathsep.join(map(os.path.abspath, sys.path))

    def run() -> Report:
        key = _held_key(path)
        argv = [sys.executable, "-I", "-c", _PROGRAM, modules, *command, "--json"]
        try:
            done = subprocess.run(
                [*argv, *(["--key-file", "/dev/stdin"] if key else [])],
                input=key.export() if key else b"",
                env=environment,
                capture_output=True,
                timeout=COMMAND_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"`{command[0]}` took over {COMMAND_SECONDS} seconds") from None
        try:
            return msgspec.json.decode(done.stdout, type=kind)
        except msgspec.DecodeError:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            error = BadInput if done.returncode == 2 else Failure
            raise error(
                said.removeprefix("error: ")
                or f"`{command[0]}` ended with status {done.returncode}"
            ) from None

    async with call.daemon.reporting:
        return await asyncio.to_thread(run)


def _held_key(path: Path) -> Key | None:
    try:
        header = config_header(path)
    except BadInput:  # a damaged file, which the command reports
        return None
    return keychain.held(header) if header else None


@handles(routes.ENCRYPT)
async def encrypt(call: Call, _: Nothing) -> Applied:
    return await _encrypt(call, None)


@handles(routes.ENCRYPT_WITH_KEY)
async def encrypt_with_key(call: Call, message: KeyMessage) -> Applied:
    return await _encrypt(call, await _owners_key(call, message))


async def _encrypt(call: Call, key: Key | None) -> Applied:
    from turnout.api import live_encryption

    path = call.daemon.config.path
    return _applied(call, *await asyncio.to_thread(live_encryption.encrypt, path, state_dir(), key))


@handles(routes.DECRYPT)
async def decrypt(call: Call, message: KeyMessage) -> Applied:
    from turnout.api import live_encryption

    path, key = call.daemon.config.path, await _owners_key(call, message)
    return _applied(call, *await asyncio.to_thread(live_encryption.decrypt, path, state_dir(), key))


async def _owners_key(call: Call, message: KeyMessage) -> Key:
    """Whoever chooses or removes the key can read any copy of the files."""
    user = user_at(call.connection)
    if user is not None and not transport.may_control(user, users=()):
        raise Denied("only root and the daemon's owner may choose or remove its key")
    key = await asyncio.to_thread(Key.fitting, header_of(message.header), message.key.encode())
    if key is None:
        raise BadInput("the key does not fit its header")
    return key


def _applied(call: Call, done: str, warnings: list[str]) -> Applied:
    log.info("%s", done)
    heap.trim_soon()
    return Applied(
        config=str(call.daemon.config.path),
        revision=call.daemon.config.revision,
        summary=[done],
        warnings=warnings + call.daemon.warnings,
    )
