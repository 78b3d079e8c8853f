"""`turnout run`: the process around the daemon."""

import asyncio
import contextlib
import enum
import logging
import os
import select
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from turnout.api.listener import serve_control
from turnout.config.model import Config
from turnout.config.revision import hold_revision_key
from turnout.config.store import ConfigStore
from turnout.control import loopback, transport
from turnout.control.instance import sole_instance
from turnout.core import heap
from turnout.core.errors import BadInput, Failure
from turnout.daemon import console
from turnout.daemon.daemon import Daemon, require_file
from turnout.firewall.boot import is_shutting_down
from turnout.gateway.host import has_leftovers
from turnout.storage.files import remove_old_drafts
from turnout.storage.keys import keychain
from turnout.storage.paths import SYSTEM_CONFIG, control_socket, passed_over_config, state_dir
from turnout.storage.trust import untrusted

MAX_SOCKETS_AT_ONCE = 500  # Python's select() on Windows raises above 512
MAX_WAIT_SECONDS = 0.25  # Ctrl-C does not interrupt it there
BATCH_WAIT_SECONDS = 0.005  # one batch is waited for, and the others go unwatched meanwhile

_Ready = list[tuple[selectors.SelectorKey, int]]

log = logging.getLogger(__name__)

SEND_SECONDS = 1.0

MAX_DESCRIPTORS = 1 << 19
GIL_TURN_SECONDS = 0.0002  # how long a thread that compiles rules can keep the event loop waiting


class BatchingSelector(selectors.SelectSelector):
    """A selector for systems that have only `select`."""

    def select(self, timeout: float | None = None) -> _Ready:
        keys = list(self.get_map().values())
        first, *others = [
            keys[start : start + MAX_SOCKETS_AT_ONCE]
            for start in range(0, len(keys) or 1, MAX_SOCKETS_AT_ONCE)
        ]
        ready = [each for batch in others for each in _ready_in(batch, 0)]
        longest = 0 if ready else BATCH_WAIT_SECONDS if others else MAX_WAIT_SECONDS
        wait = longest if timeout is None else max(0, min(timeout, longest))
        return _ready_in(first, wait) + ready


def _ready_in(keys: list[selectors.SelectorKey], timeout: float) -> _Ready:
    readers = [key.fd for key in keys if key.events & selectors.EVENT_READ]
    writers = [key.fd for key in keys if key.events & selectors.EVENT_WRITE]
    # Windows reports a failed connect as an exceptional condition, and not as writable.
    readable, writable, failed = select.select(readers, writers, writers, timeout)
    events = dict.fromkeys(readable, selectors.EVENT_READ)
    for descriptor in (*writable, *failed):
        events[descriptor] = events.get(descriptor, 0) | selectors.EVENT_WRITE
    return [(key, events[key.fd]) for key in keys if key.fd in events]


def notify(state: str) -> None:
    """Sends a state such as `READY=1`. Does nothing unless systemd asked for it."""
    if sys.platform == "win32" or not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):  # the abstract namespace
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(SEND_SECONDS)
            sender.sendto(state.encode(), address)
    except OSError as error:
        log.warning("cannot report to the service manager: %s", error)


class Stop(enum.Enum):
    """Why the daemon stops, which decides whether a kill switch that is `on` opens."""

    BY_USER = enum.auto()
    FOR_RESTART = enum.auto()
    BY_SIGTERM = enum.auto()  # a person's request, or the machine's shutdown


def run(config_path: Path, verbose: bool) -> None:
    console.log_to_terminal(verbose)
    store, state = ConfigStore(config_path), state_dir()
    with sole_instance(state):
        if has_leftovers(state):
            require_file(config_path, "put it back, or open the network with `turnout down`")
        remove_old_drafts(state)
        is_new = store.ensure()
        _check_trust(config_path, state)
        hold_revision_key(state)
        if unused := passed_over_config(config_path):
            log.warning(
                "using root's configuration and not yours, %s. To use yours, remove %s and %s",
                *(unused, config_path.parent, state),
            )
        _raise_descriptor_limit()
        if sys.platform == "linux":
            from turnout.daemon.confinement_linux import confine

            confine(config_path, state)
        if sys.platform == "win32":
            from turnout.daemon.children_windows import tie_children

            tie_children()
        sys.setswitchinterval(GIL_TURN_SECONDS)
        with asyncio.Runner(loop_factory=_loop_factory()) as runner:
            runner.run(_serve(store, state, is_new))


async def _serve(store: ConfigStore, state: Path, is_new: bool) -> None:
    daemon = Daemon(store, state, _admit_users)
    if sys.platform == "linux":
        from turnout.apps.lineage.events_linux import tend_reserved

        tend_reserved(asyncio.get_running_loop())
    keychain.may_ask = False  # it holds the key now, and a question would stop all traffic
    console.log_to_record(daemon.runtime.router.table.note_event)
    stopping: asyncio.Future[Stop] = asyncio.get_running_loop().create_future()

    def stop(reason: Stop = Stop.BY_USER) -> None:
        if not stopping.done():
            stopping.set_result(reason)

    _on_signals(daemon, stop)
    keep_guard, keep_proxy = None, True
    try:
        await daemon.start()
        control = await serve_control(
            daemon, control_socket(), stop if loopback.is_needed() else None
        )
        try:
            _admit_users(daemon.config)
            for warning in daemon.warnings:
                log.warning("%s", warning)
            heap.settle()
            console.announce(daemon.own_status(), is_new)
            console.stop_waiting_for_terminal()
            notify("READY=1")
            keep_guard = daemon.config.kill_switch != "off"  # in case of an error from here on
            reason = await stopping
            notify("STOPPING=1")
        finally:
            await control.close()
        switch = daemon.config.kill_switch
        is_guarding = switch == "on" or daemon.system_proxy.state != "off"
        keep_proxy = is_guarding and await _stays_closed(reason)
        keep_guard = switch == "lockdown" or (switch == "on" and keep_proxy)
    finally:
        try:
            await daemon.stop(keep_guard)
        finally:
            await daemon.system_proxy.stop(put_back=not keep_proxy)
    if keep_guard:
        log.warning("stopped with the kill switch closed; `turnout down` opens it")


async def _stays_closed(reason: Stop) -> bool:
    if reason is Stop.BY_SIGTERM:
        return await asyncio.to_thread(is_shutting_down)
    return reason is Stop.FOR_RESTART


def _on_signals(daemon: Daemon, stop: Callable[[Stop], None]) -> None:
    loop = asyncio.get_running_loop()
    reloads: set[asyncio.Task[None]] = set()

    async def reload() -> None:
        try:
            await daemon.reload()
        except (BadInput, Failure, OSError) as error:
            log.error("the configuration was not reloaded: %s", error)

    def start_reload() -> None:
        reloads.add(task := loop.create_task(reload()))
        task.add_done_callback(reloads.discard)

    # launchd has no other signal for a restart.
    term_restarts = os.environ.get("TURNOUT_SIGTERM") == "restart"
    actions: dict[str, Callable[[], None]] = {
        "SIGTERM": lambda: stop(Stop.FOR_RESTART if term_restarts else Stop.BY_SIGTERM),
        **dict.fromkeys(("SIGINT", "SIGBREAK"), lambda: stop(Stop.BY_USER)),
        "SIGUSR1": lambda: stop(Stop.FOR_RESTART),
        "SIGHUP": start_reload,
    }
    for name, action in actions.items():
        if number := getattr(signal, name, None):
            _on_signal(loop, number, action)


def _on_signal(loop: asyncio.AbstractEventLoop, number: int, action: Callable[[], None]) -> None:
    def handle(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(action)

    try:
        loop.add_signal_handler(number, action)
    except NotImplementedError:
        signal.signal(number, handle)


def _admit_users(config: Config) -> None:
    if loopback.is_needed():
        if config.control.users:
            log.warning("control.users has no effect without Unix sockets")
        return
    try:
        transport.admit_users(control_socket(), config.control.users)
    except FileNotFoundError:
        pass  # a change during start-up, before the socket is made
    except OSError as error:
        log.warning("cannot open the control socket to control.users: %s", error.strerror)


def _check_trust(config_path: Path, state: Path) -> None:
    """Whoever can write these holds the daemon's privileges."""
    if sys.platform == "win32" or os.geteuid() != 0:
        return
    problems = untrusted([config_path, state, Path(__file__), Path(sys.executable)])
    if problems and config_path == SYSTEM_CONFIG:
        raise Failure("the service refuses files that others can write: " + "; ".join(problems))
    if problems:
        log.warning("others can steer this root daemon: %s", problems[0])


def _raise_descriptor_limit() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
        wanted = max(soft, wanted)
        with contextlib.suppress(ValueError, OSError):
            if sys.platform == "darwin":
                from turnout.daemon.descriptors_darwin import most_descriptors

                wanted = min(wanted, most_descriptors())
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    """Never `uvloop.install()`: pyroute2 needs a plain loop on its threads."""
    try:
        import uvloop
    except ImportError:
        has_only_select = not hasattr(selectors, "PollSelector")
        return lambda: asyncio.SelectorEventLoop(BatchingSelector() if has_only_select else None)
    return uvloop.new_event_loop
