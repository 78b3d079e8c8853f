"""Writes the man page and the shells' completion scripts from the command line's own tree."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer
from typer.completion import get_completion_script  # type: ignore[attr-defined]

from turnout import __version__
from turnout.storage.paths import SYSTEM_CONFIG, SYSTEM_STATE
from turnout.ui.cli.framework import Group
from turnout.ui.cli.root import BAD_USAGE, FAILURE, INTERRUPTED, app

_ENDING = {
    "EXIT STATUS": {
        "0": "Success, with or without warnings.",
        str(FAILURE): "Failure, such as no daemon to ask.",
        str(BAD_USAGE): "Bad usage, or an invalid configuration.",
        str(INTERRUPTED): "Interrupted.",
    },
    "ENVIRONMENT": {
        "TURNOUT_CONFIG": "The configuration file.",
        "TURNOUT_STATE": "The state folder, which holds the control socket.",
        "TURNOUT_KEY_FILE, TURNOUT_PASSPHRASE": "The key of an encrypted configuration.",
    },
    "FILES": {
        "~/.config/turnout/config.yaml": "The configuration, until the service is installed.",
        str(SYSTEM_CONFIG): "The service's configuration.",
        str(SYSTEM_STATE): "The service's state.",
        "/usr/share/doc/turnout": "The manual. README.md lists its pages.",
    },
}


def man_page(date: str) -> str:
    command = typer.main.get_command(app)
    root = command.context_class(command, info_name="turnout", **command.context_settings)
    below = list(_subcommands(root))
    shared = set.intersection(*({*_parameters(each).items()} for each in below))
    lines = [
        f'.TH TURNOUT 1 {date} "Turnout {__version__}"',
        ".nh",
        ".ad l",
        ".SH NAME",
        r"turnout \- split-tunnelling router with a kill switch",
        ".SH SYNOPSIS",
        _usage(root),
        ".SH DESCRIPTION",
        *_paragraphs(command.help),
        *_paragraphs(command.epilog),
        ".SH OPTIONS",
        *_definitions({k: v for k, v in _parameters(root).items() if (k, v) not in shared}),
        ".PP",
        "Every command takes these:",
        *_definitions(dict(sorted(shared))),
        ".SH COMMANDS",
    ]
    for each in below:
        lines += [f'.SS "{_escape(each.command_path)}"', _usage(each)]
        lines += _paragraphs(each.command.help)
        lines += _definitions({k: v for k, v in _parameters(each).items() if (k, v) not in shared})
        lines += _paragraphs(each.command.epilog)
    for title, entries in _ENDING.items():
        lines += [f'.SH "{title}"', *_definitions(entries)]
    return "\n".join(lines) + "\n"


def completion_script(shell: str) -> str:
    """The script asks `turnout` for each completion, so it holds no list of commands."""
    script = get_completion_script(
        prog_name="turnout", complete_var="_TURNOUT_COMPLETE", shell=shell
    )
    if shell == "zsh":  # zsh runs the file as the completion function on the first Tab
        script += '\n_turnout_completion "$@"'
    return script + "\n"


def _subcommands(parent: Any) -> Iterator[Any]:
    """The context of each command below `parent`. An alias's subcommands are not repeated."""
    listed = []
    for name in parent.command.list_commands(parent):
        command = parent.command.get_command(parent, name)
        if command.hidden:
            continue
        context = command.context_class(command, info_name=name, parent=parent)
        yield context
        names = command.list_commands(context) if isinstance(command, Group) else []
        children = [(each, command.get_command(context, each).help) for each in names]
        if children and children not in listed:
            listed.append(children)
            yield from _subcommands(context)


def _parameters(context: Any) -> dict[str, str]:
    records = (each.get_help_record(context) for each in context.command.get_params(context))
    return dict(filter(None, records))


def _usage(context: Any) -> str:
    pieces = " ".join(context.command.collect_usage_pieces(context))
    return rf"\fB{_escape(context.command_path)}\fR {_escape(pieces)}"


def _definitions(entries: dict[str, str]) -> Iterator[str]:
    for term, meaning in entries.items():
        yield from (".TP", rf"\fB{_escape(term)}\fR", _escape(meaning))


def _paragraphs(text: str | None) -> Iterator[str]:
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        lines = [_escape(line) for line in paragraph.splitlines()]
        is_verbatim = paragraph.startswith("\b")
        yield from (".PP", ".nf", *lines[1:], ".fi") if is_verbatim else (".PP", *lines)


def _escape(line: str) -> str:
    """Keeps roff from taking a line for a request, or changing what one would copy and paste."""
    signs = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "~": r"\(ti", '"': r"\(dq"}
    return r"\&" * line.startswith(".") + line.translate(str.maketrans(signs))
