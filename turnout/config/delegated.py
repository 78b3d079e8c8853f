"""The whole file, as edited by someone who may steer the daemon but cannot open the file.

They see no secret. They cannot name a file for the daemon to read, nor change where it listens or
whom it admits. What the file on disk or the running configuration says already is no change.
"""

from operator import attrgetter

from turnout.config import node_files
from turnout.config.document import Document
from turnout.config.errors import ConfigError, Problem
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.redaction import Redacted
from turnout.config.references import references
from turnout.config.scalars import Scalar, find_scalars

_OWNER_SETTINGS = (
    *("proxy.address", "proxy.socks_port", "proxy.http_port", "proxy.users", "proxy.allow"),
    *("dns.address", "dns.port", "dns.allow", "control.users"),
)
_USE_SUDO = "`sudo turnout config edit`"


def accept_edit(edited: str, on_disk: str, running: Config) -> tuple[str, Config]:
    """The text to save, with its secrets back, and what it says."""
    path = running.path
    document = Document(Redacted(on_disk, path).restore(edited.removeprefix("\ufeff")), path)
    before, was_valid = find_scalars(on_disk)
    # First, because loading reads the files.
    _refuse_new_files(document, before, was_valid, running)
    config = parse_config(document.text, path)
    _refuse_new_access(document, config, before, running)
    return document.text, config


def _refuse_new_files(
    document: Document, before: list[Scalar], was_valid: bool, running: Config
) -> None:
    """A file keeps its use: the lines that a list skips are reported, and a node's hold its key."""
    path = running.path
    known = {("lists", each.source) for each in running.lists.values()}
    known |= {("geosite", running.geosite), ("geoip", running.geoip)}
    written = {
        (each.keys[0], each.text)
        for each in before
        if each.keys and not each.is_key and each.keys[-1] not in ("format", "every", "via")
        # In broken YAML a node's file may seem to stand under `lists`.
        if was_valid or each.keys[0] == "nodes"
    }
    problems = []
    for each in references(document):
        section = str(each.keys[0])
        if (section, each.written) in written:
            continue
        if (section, node_files.locate(each.written, path)) not in known:
            command = {"nodes": "`turnout node add NAME FILE`", "lists": "`turnout list add`"}
            how = f"{command[section]} or {_USE_SUDO}" if section in command else _USE_SUDO
            cause = f"this is no link or URL, and only root may name a new file: use {how}"
            problems.append(Problem(path, each.line, cause))
    if problems:
        raise ConfigError.listing(problems)


def _refuse_new_access(
    document: Document, config: Config, before: list[Scalar], running: Config
) -> None:
    after, problems = find_scalars(document.text)[0], []
    for setting in _OWNER_SETTINGS:
        keys, get = tuple(setting.split(".")), attrgetter(setting)
        was, now = (
            [(s.keys, s.text) for s in side if s.keys[:2] == keys] for side in (before, after)
        )
        if get(config) != get(running) and not (now and now == was):
            value = document.get(keys)
            cause = (
                f"only root may change {setting}, which decides where Turnout listens or whom it "
                f"admits: use {_USE_SUDO}"
            )
            problems.append(Problem(running.path, value.key_line if value else None, cause))
    if problems:
        raise ConfigError.listing(problems)
