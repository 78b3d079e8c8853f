"""The sign-ins of this machine's browsers. Only the hashes of tickets and tokens are kept."""

import contextlib
import hashlib
import logging
import secrets
import time
from pathlib import Path

import msgspec

from turnout.api.server import Denied
from turnout.core.errors import Failure
from turnout.storage.private import read_private, write_private

log = logging.getLogger(__name__)

SESSIONS_VERSION = 1
TICKET_SECONDS = 120.0  # time enough for a browser to start
SESSION_SECONDS = 14 * 86_400.0
MAX_PER_USER = 32  # tickets, and as many sessions; the oldest makes room


class Grant(msgspec.Struct, frozen=True):
    """A user is None where the system cannot name them."""

    asker: int | None  # whose right to steer the daemon this borrows
    holder: int | None  # the only user who may present it; None for anyone
    ends: float


class _Stored(msgspec.Struct):
    version: int
    port: int
    sessions: dict[str, Grant]


class Sessions:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tickets: dict[str, Grant] = {}
        self._sessions: dict[str, Grant] = {}
        self.port = 0  # where the sessions were made, and so where their pages are

    def recall(self) -> None:
        try:
            stored = msgspec.json.decode(read_private(self._path), type=_Stored)
        except FileNotFoundError:
            return
        except (OSError, msgspec.DecodeError):
            stored = None
        if stored is None or stored.version != SESSIONS_VERSION or not 0 < stored.port < 65_536:
            log.warning("cannot read %s; `turnout web` signs a browser in again", self._path)
            return
        self.port, self._sessions = stored.port, _unexpired(stored.sessions)

    def next_end(self) -> float | None:
        """None when no ticket and no session is left."""
        self._tickets, self._sessions = _unexpired(self._tickets), _unexpired(self._sessions)
        grants = (*self._tickets.values(), *self._sessions.values())
        return min((grant.ends for grant in grants), default=None)

    def new_ticket(self, asker: int | None) -> str:
        """Anyone may use root's: under sudo the browser runs as someone else."""
        grant = Grant(asker, asker or None, time.time() + TICKET_SECONDS)
        ticket, self._tickets = _with_new(self._tickets, grant)
        return ticket

    def redeem(self, ticket: str, user: int | None) -> str:
        grant = self._tickets.pop(digest_of(ticket), None)
        if grant is None or grant.ends <= time.time():
            raise Denied("this link was already used, or is too old; run `turnout web` again")
        if not is_holder(grant, user):
            raise Denied("this link was made for another user; run `turnout web` yourself")
        grant = Grant(grant.asker, user, time.time() + SESSION_SECONDS)
        token, self._sessions = _with_new(self._sessions, grant)
        try:
            self._save()
        except OSError as error:
            log.warning("a restart will sign the browser out: %s: %s", self._path, error.strerror)
        return token

    def find(self, token: str) -> Grant | None:
        grant = self._sessions.get(digest_of(token))
        return grant if grant and grant.ends > time.time() else None

    def clear(self) -> int:
        count = len(_unexpired(self._sessions))
        self._tickets, self._sessions = {}, {}
        try:
            self._path.unlink(missing_ok=True)  # which works on a full disk too
        except OSError as error:
            raise Failure(
                f"cannot delete {self._path}, so a restart would sign the browsers in again: "
                f"{error.strerror}"
            ) from None
        if self.port:
            with contextlib.suppress(OSError):  # only the port is lost
                self._save()
        return count

    def _save(self) -> None:
        stored = _Stored(SESSIONS_VERSION, self.port, self._sessions)
        write_private(self._path, msgspec.json.encode(stored))


def is_holder(grant: Grant, user: int | None) -> bool:
    return grant.holder is None or user is None or grant.holder == user


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _unexpired(grants: dict[str, Grant]) -> dict[str, Grant]:
    now = time.time()
    return {digest: grant for digest, grant in grants.items() if grant.ends > now}


def _with_new(grants: dict[str, Grant], new: Grant) -> tuple[str, dict[str, Grant]]:
    secret = secrets.token_urlsafe(32)
    grants = _unexpired(grants) | {digest_of(secret): new}
    own = [digest for digest, grant in grants.items() if grant.asker == new.asker]
    for digest in own[:-MAX_PER_USER]:
        del grants[digest]
    return secret, grants
