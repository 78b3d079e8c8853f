"""The LAN devices that may use the web app. Only the hashes of their tokens are kept."""

import logging
import secrets
import time
from pathlib import Path

import msgspec

from turnout.api.server import Denied
from turnout.api.web_sessions import digest_of
from turnout.core.errors import BadInput, Failure
from turnout.storage.private import read_private, write_private

log = logging.getLogger(__name__)

VERSION = 1
TICKET_SECONDS = 300.0  # time enough to find the phone and compare a fingerprint
MAX_PAIRINGS = 32  # and as many tickets
SAVE_SECONDS = 86_400.0  # how stale a stored `last_seen` may be, to spare an SD card
MAX_GUESSES = 10
GUESS_SECONDS = 60.0
MAX_GUESSERS = 4096


class Pairing(msgspec.Struct):
    id: str
    name: str
    asker: int | None  # whose right to steer the daemon this borrows
    address: str
    paired: float
    last_seen: float


class _Stored(msgspec.Struct):
    version: int
    pairings: dict[str, Pairing]


class Pairings:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tickets: dict[str, tuple[int | None, float]] = {}  # who asked, and when it ends
        self._pairings: dict[str, Pairing] = {}
        self._saved = 0.0

    def recall(self) -> None:
        try:
            stored = msgspec.json.decode(read_private(self._path), type=_Stored)
        except FileNotFoundError:
            return
        except (OSError, msgspec.DecodeError):
            stored = None
        if stored is None or stored.version != VERSION:
            log.warning("cannot read %s; `turnout web --pair` pairs a device again", self._path)
            return
        self._pairings = stored.pairings

    def all(self) -> list[Pairing]:
        return list(self._pairings.values())

    def find(self, token: str) -> Pairing | None:
        return self._pairings.get(digest_of(token))

    def new_ticket(self, asker: int | None) -> str:
        self._require_room()
        ticket = secrets.token_urlsafe(32)
        self._tickets[digest_of(ticket)] = asker, time.time() + TICKET_SECONDS
        self._tickets = dict(list(self._tickets.items())[-MAX_PAIRINGS:])
        return ticket

    def redeem(self, ticket: str, name: str, address: str) -> str:
        """Trades a ticket for a token."""
        asker, ends = self._tickets.pop(digest_of(ticket), (None, 0.0))
        if ends <= (now := time.time()):
            raise Denied("this link was already used, or is too old; make a new one")
        self._require_room()
        token = secrets.token_urlsafe(32)
        pairing = Pairing(secrets.token_hex(4), name, asker, address, now, now)
        pairings = self._pairings | {digest_of(token): pairing}
        try:
            self._save(pairings)
        except OSError as error:
            raise Failure(f"cannot save the pairing: {error.strerror}") from None
        self._pairings = pairings
        log.info("paired %s (%s) at %s with the web app", pairing.id, name, address)
        return token

    def note_use(self, pairing: Pairing, address: str) -> None:
        pairing.address, pairing.last_seen = address, time.time()
        if pairing.last_seen - self._saved > SAVE_SECONDS:
            try:
                self._save(self._pairings)
            except OSError as error:
                log.warning("cannot write %s: %s", self._path, error.strerror)

    def revoke(self, pairing: str) -> None:
        kept = {digest: each for digest, each in self._pairings.items() if each.id != pairing}
        if len(kept) == len(self._pairings):
            raise BadInput("no paired device has that ID; `turnout web --pairings` lists them")
        self._keep_only(kept)

    def clear(self) -> int:
        count = len(self._pairings)
        self._keep_only({})
        return count

    def _keep_only(self, pairings: dict[str, Pairing]) -> None:
        # The tickets go too, since a revoked device may have made one.
        self._tickets, self._pairings = {}, pairings
        try:
            if pairings:
                self._save(pairings)
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            raise Failure(
                f"cannot change {self._path}, so a restart would let the device in again: "
                f"{error.strerror}"
            ) from None

    def _require_room(self) -> None:
        if len(self._pairings) >= MAX_PAIRINGS:
            raise Failure(f"{MAX_PAIRINGS} devices are paired already; revoke one first")

    def _save(self, pairings: dict[str, Pairing]) -> None:
        self._saved = time.time()
        write_private(self._path, msgspec.json.encode(_Stored(VERSION, pairings)))


class Guesses:
    """Counts wrong tickets and tokens by address, so that a guesser holds up only itself."""

    def __init__(self) -> None:
        self._counts: dict[str, tuple[int, float]] = {}  # how many, and when they are forgotten

    def wait_for(self, address: str) -> float:
        """The seconds until this address may try again."""
        count, ends = self._counts.get(address, (0, 0.0))
        return max(ends - time.monotonic(), 0.0) if count >= MAX_GUESSES else 0.0

    def add(self, address: str) -> None:
        count, ends = self._counts.pop(address, (0, 0.0))
        if ends <= (now := time.monotonic()):
            count, ends = 0, now + GUESS_SECONDS
        self._counts[address] = count + 1, ends
        if count + 1 == MAX_GUESSES:
            log.warning("%s keeps sending the web app wrong links or tokens", address)
        if len(self._counts) > MAX_GUESSERS:
            del self._counts[next(iter(self._counts))]
