"""What every command shares: plain help, `--config` and `--json` at any level, a quick start."""

import copy
import re
from functools import cache
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from turnout.core.errors import BadInput
from turnout.storage.keys import keychain
from turnout.ui.cli import output

CONFIG_OPTION = "turnout_config"
JSON_OPTION = "turnout_json"


def examples(*commands: str) -> str:
    # \b keeps the paragraph from being wrapped again.
    return "\b\nExamples:\n" + "\n".join(f"  {command}" for command in commands)


def new_app(**settings: Any) -> typer.Typer:
    """A command group. Its commands must be declared with `cls=Command`."""
    defaults: dict[str, Any] = {
        "cls": Group,
        "add_completion": False,
        "rich_markup_mode": None,
        "pretty_exceptions_enable": False,
        "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
    }
    return typer.Typer(**defaults | settings)


class Command(TyperCommand):
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.params.extend(_shared_options())

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.get_params(ctx):
            _skip_needless_conversion(parameter)
        rest = super().parse_args(ctx, args)
        _share_options(ctx)
        return rest


class Group(TyperGroup):
    """Builds only the command that is asked for, so that start-up does not grow with the rest."""

    declared: typer.Typer

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.params.extend(_shared_options())

    def list_commands(self, ctx: Any) -> list[str]:
        members = [*self.declared.registered_commands, *self.declared.registered_groups]
        return list(map(_name_of, members))

    def declarer_of(self, name: str) -> typer.Typer:
        return self.declared

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        names = self.list_commands(ctx)
        # An unknown name builds them all, for the "Did you mean" hint.
        for name in [cmd_name] if cmd_name in names else names:
            if name not in self.commands:
                self.commands[name] = _build(self.declarer_of(name), name)
        return self.commands.get(cmd_name)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not (args or ctx.resilient_parsing or self.invoke_without_command):
            for line in ctx.get_help().splitlines():
                output.hint(line)
            raise typer.Exit(2)
        for parameter in self.get_params(ctx):
            _skip_needless_conversion(parameter)
        rest = super().parse_args(ctx, args)
        _share_options(ctx)
        return rest


def _name_of(member: Any) -> str:
    return member.name or typer.main.get_command_name(member.callback.__name__)


def _build(declarer: typer.Typer, name: str) -> Any:
    """One command of `declarer`, or one group with none of its commands built yet."""
    holder = _emptied(declarer)
    for group in declarer.registered_groups:
        if group.name == name and (declared := group.typer_instance):
            holder.registered_groups = [shell := copy.copy(group)]
            shell.typer_instance = _emptied(declared)
            built: Any = typer.main.get_group(holder).commands[name]
            built.declared = declared
            return built
    holder.registered_commands = [c for c in declarer.registered_commands if _name_of(c) == name]
    return typer.main.get_group(holder).commands[name]


def _emptied(app: typer.Typer) -> typer.Typer:
    empty = copy.copy(app)
    empty.registered_commands, empty.registered_groups = [], []
    return empty


def _shared(
    turnout_config: Annotated[
        str | None,
        typer.Option(
            "--config", metavar="FILE", help="The configuration file, in place of $TURNOUT_CONFIG."
        ),
    ] = None,
    turnout_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    turnout_key_file: Annotated[
        str | None,
        typer.Option("--key-file", metavar="FILE", help="The key of an encrypted configuration."),
    ] = None,
    turnout_passphrase_file: Annotated[
        str | None,
        typer.Option("--passphrase-file", metavar="FILE", help="Read the passphrase from here."),
    ] = None,
) -> None:
    """Declares the options that every command takes."""


@cache
def _shared_options() -> list[Any]:
    template = typer.Typer(add_completion=False)
    template.command()(_shared)
    return typer.main.get_command(template).params


def _share_options(ctx: Any) -> None:
    """Moves the shared options to `ctx.meta`, which every level of the command line sees."""
    for name in (CONFIG_OPTION, JSON_OPTION):
        if (value := ctx.params.pop(name, None)) not in (None, False):
            ctx.meta[name] = value
    for name in ("key_file", "passphrase_file"):
        if (value := ctx.params.pop(f"turnout_{name}", None)) == "":
            raise BadInput(f"--{name.replace('_', '-')} needs a file's name")
        if value is not None:
            setattr(keychain, name, value)
    keychain.may_ask = not ctx.resilient_parsing  # completion must never wait for an answer


def _skip_needless_conversion(parameter: Any) -> None:
    """Passes text, plain numbers and absent options straight through.

    Typer imports pydantic to convert them, which doubles the time that a command takes to start.
    """
    descriptor = getattr(parameter, "type_descriptor", None)
    if descriptor is None or descriptor.is_ranged:
        return
    declared, is_many = descriptor.annotation, parameter.multiple or parameter.nargs == -1

    def process_value(ctx: Any, value: Any) -> object:
        if value is None and not parameter.required:
            value = () if is_many else None
        elif is_many and value in ((), []) and not parameter.required:
            value = []
        elif is_many and declared == list[str] and value and all(map(str.isprintable, value)):
            value = list(value)
        elif declared is int and isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value):
            value = int(value)
        elif declared not in (str, int, bool) or type(value) is not declared:
            return type(parameter).process_value(parameter, ctx, value)
        return parameter.callback(ctx, parameter, value) if parameter.callback else value

    parameter.process_value = process_value
