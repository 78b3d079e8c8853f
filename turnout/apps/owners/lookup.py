"""Finds who owns a socket, and which `app:`, `process:` and `user:` keys that process meets.

For a question that came through the system's resolver, `WaitingClients` narrows down who asked. A
connection carries one look-up at a time. So a client that is known to wait for one name did not ask
for another, and a slow look-up by one app does not decide the route of the others'.
"""

import asyncio
import functools
import logging
import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from turnout.apps.lineage.tree import Image, Lineage
from turnout.apps.model import App
from turnout.apps.owners.matching import RESOLVER_USERS, RESOLVERS, Matcher
from turnout.apps.process_model import (
    UNSEEN,
    LineageKeeper,
    Program,
    ResolverClients,
    Socket,
    System,
)
from turnout.core.addresses import Endpoint
from turnout.core.errors import Failure
from turnout.core.facts import Transport
from turnout.core.log_throttle import LogThrottle
from turnout.core.tasks import supervise
from turnout.core.text import printable
from turnout.storage.paths import LINEAGE

MAX_SEARCHES = 1024
MAX_QUICK_MISSES = 16  # once so many wait for a scan, later searches join it without a quick look
MAX_REMEMBERED = 1024
MAX_USERS = 256
RELOAD_SECONDS = 5

_log = logging.getLogger(__name__)


def open_system() -> System | None:
    """None where owners cannot be found."""
    if sys.platform == "linux":
        from turnout.apps.owners.system_linux import LinuxSystem

        return LinuxSystem()
    if sys.platform == "darwin":
        from turnout.apps.owners.system_darwin import DarwinSystem, Kernel

        return DarwinSystem(Kernel())
    from turnout.apps.owners.system_portable import PortableSystem

    return PortableSystem()


def open_resolver_clients() -> ResolverClients | None:
    """None where they cannot be found."""
    if sys.platform == "linux":
        from turnout.apps.resolved_linux import ResolvedClients

        return ResolvedClients()
    return None


@dataclass(frozen=True, slots=True)
class Owner:
    pid: int | None  # None: the process or its lineage is unknown, so `keys` may lack some
    uid: int
    name: str
    path: str
    app_id: str | None
    keys: frozenset[str]
    is_resolver: bool  # it asks DNS on behalf of others


class Owners:
    """Use it from the event loop only."""

    def __init__(
        self, apps: Callable[[Collection[int]], Sequence[App]], state: Path | None = None
    ) -> None:
        self._list_apps = apps
        self._system = open_system()
        self._lineage = Lineage(self._system) if self._system else None
        self._store: LineageKeeper | None = None
        if sys.platform == "linux" and state and self._lineage:
            from turnout.apps.lineage.store_linux import LineageStore

            self._store = LineageStore(state / LINEAGE, self._lineage, self._rules_of)
        self._resolver_clients = open_resolver_clients()
        self._keys: frozenset[str] = frozenset()
        self._program_keys: frozenset[str] = frozenset()
        self._user_keys: dict[int, frozenset[str]] = {}
        self._resolver_uids: set[int] = set()
        # What was last found. A look that fails must not stop a rule from matching.
        self._apps: Sequence[App] = ()
        self._uids_by_name: dict[str, int] = {}
        self._pins: set[str] = set()
        self._matcher = Matcher((), ())
        self._owners: dict[tuple[int, int, Image, tuple[str, ...]], Owner] = {}
        self._seen: set[tuple[str, int]] = set()
        self._uids: set[int] = set()
        self._loading = asyncio.Lock()
        self._loaded_at = 0.0
        self._reload: asyncio.Task[None] | None = None
        self._searches = 0
        self._dumping = asyncio.Semaphore(2)
        self._scanning = asyncio.Lock()
        self._next_scan: tuple[set[int], asyncio.Task[dict[int, tuple[int, int]]]] | None = None
        self._log_throttle = LogThrottle(_log, math.inf, MAX_REMEMBERED)
        self._knows_apps = False  # even if no rule names one

    @property
    def seeks_processes(self) -> bool:
        """If not, an owner without a pid is a complete answer."""
        return bool(self._program_keys or self._pins)

    async def configure(self, keys: Collection[str], *, track: bool = True) -> None:
        """`of_program` alone needs no tracking of processes."""
        async with self._loading:
            if track and keys and self._resolver_clients:
                self._resolver_clients.start()
            has_app_rules = track and any(key.startswith("app:") for key in keys)
            if has_app_rules and self._lineage:
                self._lineage.start()
                await self._lineage.snapshot()
            await self._load(frozenset(keys))
            if self._store and has_app_rules:
                await self._store.follow()
                self._owners.clear()
            elif self._store:
                self._store.discard()
            self._track_if_needed()

    def find(self, transport: Transport, local: Endpoint, remote: Endpoint | None) -> Owner | None:
        """None if it cannot be found quickly. `local` must be an address of this machine."""
        if not self._system or not (self._keys or self._pins):
            return None
        try:
            socket = self._system.socket(transport, local, remote)
            if socket is None and remote is None:
                socket = self._system.socket_at(transport, local)
        except OSError as error:
            self._warn_of_look_up(error)
            return None
        return self._quickly(self._system, socket) if socket else None

    async def search(
        self, transport: Transport, local: Endpoint, remote: Endpoint | None
    ) -> Owner | None:
        """None if not even the user is known."""
        system = self._system
        if not system or not (self._keys or self._pins):
            return None
        self._searches += 1
        try:
            is_busy = self._searches > MAX_SEARCHES
            socket = system.socket(transport, local, remote)
            if socket is None and not is_busy:
                async with self._dumping:
                    socket = await asyncio.to_thread(system.socket_at, transport, local)
            return await self._of_socket(system, socket, may_scan=not is_busy) if socket else None
        except OSError as error:
            self._warn_of_look_up(error)
            return None
        finally:
            self._searches -= 1

    async def root_program_at(self, transport: Transport, local: Endpoint) -> str:
        """The name of the program that holds a socket of root's, even if no rule names one.

        Empty if it is unknown. Other users' sockets are spared the search.
        """
        if not self._system or not self._lineage:
            return ""
        try:
            socket = await self._socket_at(self._system, transport, local)
            pid = await self._holder_of(self._system, socket) if socket and not socket.uid else None
        except OSError as error:
            self._warn_of_look_up(error)
            return ""
        process = self._lineage.get(pid) if pid else None
        return process.image.run.program.name if process else ""

    async def clients_of(self, transport: Transport, local: Endpoint) -> dict[Socket, Owner] | None:
        """Those for whom a resolver may have sent a query from `local`. Empty if they are unknown.

        None if it is not a resolver whose clients can be told.
        """
        system, finder = self._system, self._resolver_clients
        if not system or not finder:
            return None
        try:
            if not (pid := await self._holder_at(system, transport, local)):
                return None
            if (sockets := await finder.of(pid)) is None:
                return None
            found = {socket: self._quickly(system, socket) for socket in sockets}
            missed = [socket for socket in sockets if not found[socket] and finder.is_open(socket)]
            owners = await asyncio.gather(*(self._of_socket(system, s, True) for s in missed))
            found.update(zip(missed, owners, strict=True))
            # One that has closed meanwhile was waiting for another answer.
            return {
                socket: owner
                for socket, owner in found.items()
                if owner and (owner.pid or not self.seeks_processes or finder.is_open(socket))
            }
        except OSError as error:
            self._log_throttle.warn(
                f"cannot tell which program asked the system's resolver ({error.strerror}): "
                "look-ups take the first tunnel that an app rule could give them"
            )
            return {}

    async def search_ping(self, source: str, identifier: int) -> Owner | None:
        if not (system := self._system):
            return None
        async with self._dumping:
            socket = await asyncio.to_thread(system.ping_socket, ":" in source, identifier)
        return await self._of_socket(system, socket, may_scan=True) if socket else None

    async def owners_of(self, sockets: Collection[Socket]) -> dict[Socket, Owner]:
        """What `search` would find for each, from one scan."""
        try:
            holders = await self.holders_of(sockets) if sockets and self.seeks_processes else {}
        except OSError as error:
            self._warn_of_look_up(error)
            holders = {}
        of_user = functools.cache(self._of_user)
        return {socket: holders.get(socket) or of_user(socket.uid) for socket in sockets}

    async def learn_apps(self) -> None:
        """For reports, which name programs that no rule asks about."""
        if not self._knows_apps:
            async with self._loading:
                self._knows_apps = True
                await self._load(self._keys)

    def socket_of(self, transport: Transport, local: Endpoint, remote: Endpoint) -> Socket | None:
        try:
            return self._system.socket(transport, local, remote) if self._system else None
        except OSError as error:
            self._warn_of_look_up(error)
            return None

    def likely_holder_of(self, socket: Socket) -> Owner | None:
        pid = self._system.likely_holder(socket.inode) if self._system else None
        return None if pid is None else self._of_process(pid, socket.uid)

    async def holders_of(self, sockets: Collection[Socket]) -> dict[Socket, Owner | None]:
        if not (system := self._system):
            return {}
        held = await asyncio.to_thread(system.holders, {socket.inode for socket in sockets})
        for pid, descriptor in dict(held.values()).items():
            system.remember_holder(pid, descriptor)
        of_process = functools.cache(self._of_process)
        return {s: of_process(held[s.inode][0], s.uid) for s in sockets if s.inode in held}

    def of_program(self, path: str, uid: int, leads_to: Sequence[str] | None = None) -> Owner:
        """For a path, bare name or application id. It has no pid, yet its keys are complete."""
        return self._judge(None, uid, self._matcher.program_named(path, leads_to), (), ())

    def app_called(self, text: str) -> str | None:
        """What `of_program` takes for an id, a command or the name in a menu. None: unknown."""
        return self._matcher.app_called(text)

    def app_named_by(self, key: str) -> str | None:
        """The id of the installed application that a configured key stands for."""
        return self._matcher.app_ids.get(key)

    def pin(self, pid: int, key: str) -> int:
        """Makes `key` hold for the process and all that it starts. Returns its start time."""
        if not self._system or not self._lineage:
            raise Failure("routing one command is not supported on this system")
        if not (status := self._system.status(pid)):
            raise Failure(f"process {pid} is not running")
        self._lineage.start()
        if self._resolver_clients:
            self._resolver_clients.start()
        self._pins.add(key)
        self._owners.clear()
        self._lineage.pin(pid, key)
        return status.started

    def repin(self, pid: int, started: int, key: str) -> bool:
        """False if that process has ended, even if another now has its pid."""
        status = self._system.status(pid) if self._system else None
        if not status or status.started != started:
            return False
        try:
            return self.pin(pid, key) == started
        except Failure:
            return False

    def unpin(self, key: str) -> None:
        self._pins.discard(key)
        self._owners.clear()
        if self._lineage:
            self._lineage.unpin(key)
        if not self._loading.locked():
            self._track_if_needed()

    def pin_roots(self, key: str) -> list[tuple[int, int]]:
        """The processes, with their start times, that `repin` needs to find all the others."""
        return self._lineage.pin_roots(key) if self._lineage else []

    def pin_is_live(self, key: str) -> bool:
        """Whether the pinned process, or any that it started, still runs."""
        if key not in self._pins or self._lineage is None:
            return False
        try:
            return self._lineage.pin_is_live(key)
        except OSError:  # in doubt the command keeps its route
            return True

    def close(self) -> None:
        if self._reload:
            self._reload.cancel()
        if self._resolver_clients:
            self._resolver_clients.stop()
        if self._store:
            self._store.close()
        if self._system and self._lineage:
            self._lineage.stop()
            self._system.close()
        self._system = self._lineage = self._store = None

    def _track_if_needed(self) -> None:
        if self._lineage and not self._pins and not any(k.startswith("app:") for k in self._keys):
            self._lineage.stop()
        if self._resolver_clients and not (self._pins or self._keys):
            self._resolver_clients.stop()

    def _warn_of_look_up(self, error: OSError) -> None:
        self._log_throttle.warn(f"cannot look up the owners of sockets: {error}")

    async def _load(self, keys: frozenset[str]) -> None:
        users = {key for key in keys if key.startswith("user:")}
        matcher, uids = Matcher((), ()), dict[str, int]()
        if keys - users or self._knows_apps:
            matcher = await asyncio.to_thread(self._make_matcher, keys - users, set(self._uids))
        if keys:
            names = [*(key.removeprefix("user:") for key in users), *RESOLVER_USERS]
            uids = await asyncio.to_thread(self._uids_of, names)
        self._keys, self._program_keys, self._matcher = keys, keys - users, matcher
        self._resolver_uids = {uid for name in RESOLVER_USERS if (uid := uids.get(name))}
        self._uids_by_name, self._user_keys = uids, {}
        for key in users:
            if (uid := uids.get(key.removeprefix("user:"))) is not None:
                self._user_keys[uid] = self._user_keys.get(uid, frozenset()) | {key}
            elif self._system:
                self._log_throttle.warn(f"{key} matches nothing: there is no such user")
        self._owners.clear()
        self._loaded_at = monotonic()

    def _uids_of(self, users: Collection[str]) -> dict[str, int]:
        """The system says "no such user" also when it cannot reach its records."""
        found = {user: uid for user in users if (uid := self._uid_of(user)) is not None}
        return {user: uid for user, uid in self._uids_by_name.items() if user in users} | found

    def _uid_of(self, user: str) -> int | None:
        if user.isascii() and user.isdigit():
            return int(user)
        return system.uid_of(user) if (system := self._system) else None

    def _make_matcher(self, keys: Collection[str], uids: set[int]) -> Matcher:
        if system := self._system:
            uids |= system.active_uids()
        try:
            self._apps = self._list_apps(uids)
        except (OSError, Failure) as error:
            self._log_throttle.warn(f"rules that name an application's id may not match: {error}")
            self._seen.clear()  # so that the next unknown program prompts another look
        return Matcher(keys, self._apps)

    async def _load_again(self) -> None:
        await asyncio.sleep(self._loaded_at + RELOAD_SECONDS - monotonic())
        async with self._loading:
            await self._load(self._keys)

    def _notice(self, path: str, uid: int) -> None:
        """A new program may have been installed just now, or be a link's new target."""
        if (path, uid) in self._seen or not (self._program_keys or self._knows_apps):
            return
        if len(self._seen) >= MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add((path, uid))
        if len(self._uids) < MAX_USERS:
            self._uids.add(uid)
        if self._reload is None or self._reload.done():
            self._reload = supervise("look for new applications", self._load_again)

    async def _scan(self, system: System, inode: int) -> tuple[int, int] | None:
        """All who ask while one scan runs share the next."""

        async def scan(inodes: set[int]) -> dict[int, tuple[int, int]]:
            async with self._scanning:
                self._next_scan = None
                return await asyncio.to_thread(system.holders, inodes)

        if self._next_scan is None:
            wanted: set[int] = set()
            self._next_scan = wanted, asyncio.create_task(scan(wanted))
        wanted, task = self._next_scan
        wanted.add(inode)
        return (await asyncio.shield(task)).get(inode)

    async def _holder_at(self, system: System, transport: Transport, local: Endpoint) -> int | None:
        socket = await self._socket_at(system, transport, local)
        return await self._holder_of(system, socket) if socket else None

    async def _socket_at(
        self, system: System, transport: Transport, local: Endpoint
    ) -> Socket | None:
        if socket := system.socket(transport, local, None):
            return socket
        async with self._dumping:
            return await asyncio.to_thread(system.socket_at, transport, local)

    async def _holder_of(self, system: System, socket: Socket) -> int | None:
        if pid := system.likely_holder(socket.inode):
            return pid
        if not (holder := await self._scan(system, socket.inode)):
            return None
        system.remember_holder(*holder)
        return holder[0]

    async def _of_socket(self, system: System, socket: Socket, may_scan: bool) -> Owner:
        is_crowded = self._next_scan is not None and len(self._next_scan[0]) >= MAX_QUICK_MISSES
        owner = None if is_crowded and may_scan else self._quickly(system, socket)
        if not owner and may_scan and (holder := await self._scan(system, socket.inode)):
            system.remember_holder(*holder)
            owner = self._of_process(holder[0], socket.uid)
        return owner or self._of_user(socket.uid)

    def _quickly(self, system: System, socket: Socket) -> Owner | None:
        if not self.seeks_processes:
            return self._of_user(socket.uid)
        pid = system.likely_holder(socket.inode)
        return None if pid is None else self._of_process(pid, socket.uid)

    def _of_user(self, uid: int) -> Owner:
        keys = self._user_keys.get(uid, frozenset())
        return Owner(None, uid, "", "", None, keys, uid in self._resolver_uids)

    def _of_process(self, pid: int, uid: int) -> Owner | None:
        if not self._lineage or not (process := self._lineage.get(pid)):
            return None
        image = process.image
        identity = pid, uid, image, process.pins
        if owner := self._owners.get(identity):
            return owner
        ancestors = [run.program for run in image.ancestors]
        owner = self._judge(pid, uid, image.run.program, ancestors, process.pins[-1:])
        if not process.pins and self._may_lack_keys(image.run.program, ancestors):
            owner = replace(owner, pid=None)
        if len(self._owners) >= MAX_REMEMBERED:
            self._owners.clear()
        self._owners[identity] = owner
        if self._store:
            self._store.secure(pid)
        if not self._matcher.judge(image.run.program, ())[1]:
            self._notice(owner.path, uid)
        return owner

    def _rules_of(self, line: Sequence[Program]) -> frozenset[str]:
        """The `app:` keys of a program with these ancestors, and a mark if it may lack some."""
        program, *ancestors = line
        keys = {key for key in self._matcher.judge(program, ancestors)[0] if key.startswith("app:")}
        if self._may_lack_keys(program, ancestors):
            keys.add("unknown")
        return frozenset(keys)

    def _may_lack_keys(self, program: Program, ancestors: Sequence[Program]) -> bool:
        """Whether a launcher that was never seen could have passed down a rule or a pin."""
        if UNSEEN not in ancestors:
            return False
        if self._pins:
            return True
        return self._matcher.may_inherit(program, ancestors[: ancestors.index(UNSEEN)])

    def _judge(
        self,
        pid: int | None,
        uid: int,
        program: Program,
        ancestors: Sequence[Program],
        pins: Sequence[str],
    ) -> Owner:
        keys, app_id = self._matcher.judge(program, ancestors)
        held = frozenset((*keys, *pins, *self._user_keys.get(uid, ())))
        is_resolver = not RESOLVERS.isdisjoint(program.names)
        name, path = printable(program.name), printable(program.path)
        return Owner(pid, uid, name, path, app_id, held, is_resolver)


class WaitingClients:
    def __init__(self) -> None:
        self._names: dict[Socket, list[str]] = {}  # of the queries that have no reply yet
        self._asking_in_parallel: set[Socket] = set()

    def possible_askers(self, name: str, clients: Collection[Socket]) -> list[Socket]:
        if clients:
            self._asking_in_parallel.intersection_update(clients)
        if name.startswith("_"):  # a service's targets are then looked up all at once
            self._asking_in_parallel.update(clients)
        return [
            client
            for client in clients
            if client in self._asking_in_parallel
            or all(_may_go_with(name, other) for other in self._names.get(client, ()))
        ]

    def add(self, client: Socket, name: str) -> Callable[[], None]:
        """Notes that the client waits for the name. Returns what to call before the reply."""
        names = self._names.setdefault(client, [])
        names.append(name)

        def remove() -> None:
            names.remove(name)
            if not names:
                del self._names[client]

        return remove


def _may_go_with(name: str, other: str) -> bool:
    """Whether one look-up can ask for both: under two search domains, or for a zone's keys."""
    return name.partition(".")[0] == other.partition(".")[0] or other.endswith(f".{name}")
