"""`turnout doctor`: names what is missing or in the way. It changes nothing and sends nothing."""

import errno
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.errors import ConfigError
from turnout.config.loader import load_config
from turnout.config.model import Config
from turnout.control.client import AccessDenied, ControlClient, NotRunning
from turnout.control.messages import Status
from turnout.core.addresses import family_of, show_endpoint
from turnout.core.errors import Failure
from turnout.service.findings import Finding, Subject, problem_if
from turnout.storage.paths import is_closed
from turnout.storage.sealing import SealError
from turnout.upstream.engine.installed import unusable_nodes

Check = Callable[[Subject], Iterator[Finding]]


def examine(path: Path, must_exist: bool, state: Path, client: ControlClient) -> list[Finding]:
    """Problems first."""
    findings: list[Finding] = []
    config = _load(path, must_exist, findings)
    status, has_daemon = _ask(client, findings)
    subject = Subject(config or Config(path), state, status, has_daemon)
    checks: dict[str, Check] = {"engines": _engines}
    if config is not None:
        checks["ports"] = _ports
    if sys.platform == "linux":
        from turnout.service.doctor_linux import CHECKS

        checks |= CHECKS
    elif sys.platform == "darwin":
        from turnout.service.doctor_darwin import CHECKS

        checks |= CHECKS
    for name, check in checks.items():
        try:
            findings.extend(check(subject))
        except (Failure, OSError) as error:
            cause = f"this could not be examined: {error}"
            findings.append(Finding("warning", name, cause, "run `sudo turnout doctor`"))
    if status is not None:
        findings.extend(_daemon(status, {finding.cause for finding in findings}))
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.level != "problem")


def _load(path: Path, must_exist: bool, findings: list[Finding]) -> Config | None:
    if is_closed(path):
        cause = f"you may not read {path}, so it was not examined"
        fix = "run `sudo turnout doctor`; a running service examines it for control.users"
        findings.append(Finding("warning", "config", cause, fix))
        return None
    config = None
    try:
        config = load_config(path)
        if not path.exists():
            fix = "name another with --config, or let `turnout run` write it"
            findings.append(Finding(problem_if(must_exist), "config", f"{path} is missing", fix))
            return config
        build_classifier(config)
    except ConfigError as error:
        fix = "correct the file; `turnout check` validates it"
        if isinstance(error.__context__, SealError):
            fix = (
                "give its key with --key-file, or its passphrase with --passphrase-file; "
                "if that is lost or the file is damaged, `turnout restore` a backup"
            )
        findings += [Finding("problem", "config", line, fix) for line in str(error).splitlines()]
    else:
        fix = "change the line if that is not meant"
        findings += [Finding("warning", "config", line, fix) for line in config_warnings(config)]
    return config


def _ask(client: ControlClient, findings: list[Finding]) -> tuple[Status | None, bool]:
    try:
        return client.status(), True
    except NotRunning:
        return None, False
    except AccessDenied as error:
        fix = "use sudo, or add yourself to control.users"
        findings.append(Finding("warning", "daemon", str(error), fix))
    except Failure as error:
        fix = "restart it; `turnout down` stops even one that is stuck"
        findings.append(Finding("problem", "daemon", str(error), fix))
    return None, True


def _daemon(status: Status, said: set[str]) -> Iterator[Finding]:
    for node in status.nodes:
        if not node.up:
            cause = f"node {node.name} is down: {node.problem or 'it does not answer'}"
            fix = f"try it with `turnout node test {node.name}`, or `turnout node use` another"
            yield Finding("problem", "nodes", cause, fix)
    for warning in status.warnings:
        if warning not in said:
            yield Finding("warning", "daemon", warning, "`turnout log` has the details")


def _engines(subject: Subject) -> Iterator[Finding]:
    if subject.status is not None:  # a daemon has its own PATH, and reports its nodes
        return
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in unusable_nodes(subject.config.nodes).items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, (first, *others) in names_by_reason.items():
        more = f" (and {len(others)} more)" if others else ""
        fix = "install what is missing, or use another node"
        yield Finding("problem", "engines", f"node {first}{more} is down: {reason}", fix)


def _ports(subject: Subject) -> Iterator[Finding]:
    if subject.has_daemon and subject.status is None:
        return
    own = {each.port for each in subject.status.listeners} if subject.status else set()
    proxy, dns = subject.config.proxy, subject.config.dns
    for key, address, port, kind in (
        ("proxy.socks_port", proxy.address, proxy.socks_port, socket.SOCK_STREAM),
        ("proxy.http_port", proxy.address, proxy.http_port, socket.SOCK_STREAM),
        ("proxy.mixed_port", proxy.address, proxy.mixed_port, socket.SOCK_STREAM),
        ("dns.port", dns.address, dns.port, socket.SOCK_STREAM),
        ("dns.port", dns.address, dns.port, socket.SOCK_DGRAM),
    ):
        if port is None or port in own:
            continue
        try:
            with socket.socket(family_of(address), kind) as trial:
                if kind == socket.SOCK_STREAM and sys.platform != "win32":
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((address, port))
        except OSError as error:
            fixes = {
                errno.EADDRINUSE: f"stop the program that has it, or change {key}",
                errno.EACCES: f"run as root, or set {key} above 1023",
            }
            fix = fixes.get(error.errno or 0, f"set {key.split('.')[0]}.address to a local one")
            cause = f"cannot listen on {show_endpoint(address, port)} ({key}): {error.strerror}"
            yield Finding("problem", "ports", cause, fix)
