"""Sets a scenario up, and puts its contenders under load in turn."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import run

from bench import configs, contenders, results, usage
from bench.configs import Setup
from bench.contenders import Contender, Running
from bench.network import (
    DNS_PORT,
    FAR_SITE,
    HTTP_PORT,
    PLAIN_PORT,
    SITE,
    SOCKS_PORT,
    TLS_PORT,
    VLESS_PORT,
    BenchError,
    Host,
    Internet,
    Machine,
    Process,
    SocksHost,
    find,
)
from bench.results import Result, Sample, Series
from bench.rules import Rule

APP, OTHER_APP = "loadgen", "otherapp"
WARM_UP_SECONDS = 0.1
# Peers search the descriptors of a socket's user for its owner, and root has far more than most.
AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=keep")


@dataclass(frozen=True)
class Options:
    rounds: int
    seconds: float
    programs: Sequence[str]  # those that were asked for
    versions: dict[str, str | None]
    rules: Sequence[Rule] | None = None  # the user's own
    geosite: Path | None = None
    geoip: Path | None = None
    profile: Path | None = None


_LOOK_UP = (
    "import sys, dns.message, dns.query; name, port = sys.argv[1:]; "
    "dns.query.udp(dns.message.make_query(name, 'A'), '127.0.0.1', 5, int(port))"
)


@dataclass(frozen=True)
class Load:
    title: str
    command: str  # the load generator's
    options: tuple[object, ...] = ()
    site: str = SITE
    port: int = PLAIN_PORT
    app: str = APP
    route: str = "relayed"  # or "node", or "kernel" where Turnout leaves the flow to the kernel


FAR = Load("control", "rate", site=FAR_SITE, route="node")


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def build_loadgen() -> Path:
    source = Path(__file__).with_name("loadgen.c")
    program = source.parent / ".build" / APP
    changed = max(part.stat().st_mtime for part in source.parent.glob("loadgen*.[ch]"))
    if not program.exists() or program.stat().st_mtime < changed:
        program.parent.mkdir(exist_ok=True)
        draft = program.with_suffix(f".{os.getpid()}")
        done = run(["cc", "-O2", "-pthread", "-o", draft, source], capture_output=True, text=True)
        if done.returncode:
            raise BenchError(f"cannot compile {source}: {done.stderr.strip()}")
        draft.replace(program)
    return program


class Arena:
    def __init__(self, folder: Path, options: Options, exits: ExitStack) -> None:
        self.folder, self.options, self._exits = folder, options, exits
        folder.chmod(0o711)
        for app in (APP, OTHER_APP):
            shutil.copyfile(build_loadgen(), folder / app).chmod(0o755)
        self.internet = Internet(folder, exits)
        self._nodes: dict[bool, tuple[Machine, Process]] = {}
        lifetime = ("--seconds", 24 * 3600)
        for site in (SITE, FAR_SITE):
            ports = (PLAIN_PORT, TLS_PORT, 53)
            server = self.internet.start(folder / APP, "serve", site, *ports, *lifetime)
            server.wait_until(lambda server=server: "ready" in server.output, "no site")

    def _node(self, vless: bool) -> tuple[Machine, Process]:
        if vless not in self._nodes:
            if vless:
                node = contenders.run_xray(self.internet, configs.vless_node())
                self._nodes[vless] = self.internet, node
            else:
                host = SocksHost(self.internet, self._exits)
                config = contenders.write_turnout(host, configs.socks_node())
                self._nodes[vless] = host, contenders.run_turnout(host, config)
        return self._nodes[vless]

    @contextmanager
    def lineup(
        self,
        result: Result,
        setup: Setup,
        entrants: Sequence[Contender],
        titles: Sequence[str],
        control: Load | None = FAR,
    ) -> Iterator[list[Running]]:
        """Starts the entrants, and yields those that send `control` through the node."""

        def excuse(contender: Contender, note: str) -> None:
            for title in titles:
                result.series(title, contender).note = note

        with ExitStack() as exits:
            started, fit = [], []
            has_node = not setup.vless or self.options.versions["xray"]
            node = self._node(setup.vless) if has_node else None
            for contender in entrants:
                if contender.program in self.options.programs:
                    if not self.options.versions[contender.program]:
                        excuse(contender, "absent")
                    elif node is None:
                        excuse(contender, "needs Xray, which is absent")
                    else:
                        excuse(contender, "")
                        host = Host(self.internet, exits)
                        started.append(contenders.start(contender, setup, host))
            if node:
                port = VLESS_PORT if setup.vless else SOCKS_PORT
                machine, process = node
                process.wait_until(lambda: machine.listens(port), "the node did not start")
            for running in started:
                try:
                    running.wait()
                    if control and running.process:
                        self.check_control(running, setup, control)
                    if setup.looked_up and running.contender.program == "turnout":
                        running.host.run(sys.executable, "-c", _LOOK_UP, setup.looked_up, DNS_PORT)
                    fit.append(running)
                except BenchError as error:
                    excuse(running.contender, "did not run")
                    result.problems.append(f"{running.contender}: {error}")
            with self._profiling(fit):
                yield fit

    def check_control(self, running: Running, setup: Setup, control: Load = FAR) -> None:
        """Shows that the contender is in the path and applies the rules."""
        command = self.command(running, setup, control, "--count", 1)
        for _ in range(3):  # a peer may open its port before it is wholly up
            report = json.loads(running.host.run(*command))
            if not report["failed"]:
                break
        if not report["ok"]:
            outcome = report["error"] or f"it was seen from {report['seen']}"
            raise BenchError(f"a flow that the rules tunnel missed the node: {outcome}")

    @contextmanager
    def _profiling(self, lineup: list[Running]) -> Iterator[None]:
        path = self.options.profile
        turnout = next((one for one in lineup if str(one.contender) == "turnout"), None)
        if not path or not turnout:
            yield
            return
        kind = {".svg": "flamegraph", ".json": "speedscope"}.get(path.suffix, "raw")
        record = ["record", "--native", "--pid", str(turnout.process.pid), "-f", kind, "-o", path]
        spy = Process([find("py-spy"), *record], self.folder / "py-spy.log")
        self._exits.callback(spy.kill)
        spy.wait_until(lambda: "Sampling" in spy.output, "py-spy did not start")
        yield
        spy.finish(interrupt=True)
        progress(f"  profile: {path}" if path.exists() else f"  no profile: {spy.output.strip()}")

    def command(self, running: Running, setup: Setup, load: Load, *more: object) -> list[object]:
        """The source that the site must see tells the three routes apart."""
        host, bare = running.host, running.process is None
        target = f"{load.site}:{load.port}"
        if bare or (load.route == "kernel" and running.contender.program == "turnout"):
            expected = host.client
        else:
            expected = setup.node if load.route == "node" else host.own
        if setup.sniff and load.route != "kernel" and running.contender.program == "turnout":
            way = []  # its relay would keep the client's address, and look like the kernel
        elif bare or setup.gateway:
            way = ["--source", host.client]
        elif load.command == "dns":
            target, way = f"127.0.0.1:{DNS_PORT}", []
        elif setup.http:
            way = ["--connect", f"127.0.0.1:{HTTP_PORT}"]
        else:
            way = ["--socks", f"127.0.0.1:{SOCKS_PORT}"]
        options = [*way, "--expect", expected, *load.options, *more]
        return [*AS_NOBODY, self.folder / load.app, load.command, target, *options]

    def sample(
        self, running: Running, setup: Setup, load: Load, series: Series, seconds: float
    ) -> Sample:
        pid = running.process and running.process.pid
        before = usage.cpu_seconds(pid) if pid else 0
        command = self.command(running, setup, load, "--seconds", seconds)
        series.count(report := json.loads(running.host.run(*command)))
        cpu = usage.cpu_seconds(pid) - before if pid else 0
        if load.command == "bulk":
            sample = {results.GBIT: report["gbit"]}
            cost = {results.CPU_PER_GB: cpu * 1e9 / max(report["bytes"], 1)}
        else:
            unit = {"rate": results.RATE, "udp": results.PACKETS, "dns": results.ANSWERS}
            sample = {unit[load.command]: report["per_second"]}
            sample |= {results.P50: report["p50_us"], results.P99: report["p99_us"]}
            cost = {results.CPU_EACH: cpu * 1e6 / max(report["ok"], 1)}
        if pid:
            share = 100 * cpu / report["seconds"]
            sample |= cost | {results.CPU_SHARE: share, results.MEMORY: usage.megabytes(pid)}
        return sample

    def rounds(self, title: str, lineup: list[Running]) -> Iterator[Running]:
        """Each contender once a round, and a different one first each time."""
        for number in range(self.options.rounds if lineup else 0):
            progress(f"  {title}: round {number + 1} of {self.options.rounds}")
            first = number % len(lineup)
            yield from lineup[first:] + lineup[:first]

    def race(
        self,
        result: Result,
        setup: Setup,
        entrants: Sequence[Contender],
        loads: Sequence[Load],
        control: Load | None = FAR,
    ) -> None:
        titles = [load.title for load in loads]
        with self.lineup(result, setup, entrants, titles, control) as lineup:
            for load in loads:
                for running in lineup:
                    series = result.series(load.title, running.contender)
                    self.sample(running, setup, load, series, WARM_UP_SECONDS)
                for running in self.rounds(load.title, lineup):
                    series = result.series(load.title, running.contender)
                    sample = self.sample(running, setup, load, series, self.options.seconds)
                    series.samples.append(sample)
