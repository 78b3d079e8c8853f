"""`capabilities`: what each engine can express. Also the `--engine` and `--platform` options."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Annotated, TypeVar

import typer

from turnout.core.errors import BadInput
from turnout.ui.cli import output
from turnout.ui.cli.framework import JSON_OPTION, Command, examples, new_app

T = TypeVar("T", bound=str)

ENGINE_HELP = "xray, sing-box or wireguard."
EngineOption = Annotated[str | None, typer.Option("--engine", metavar="ENGINE", help=ENGINE_HELP)]
PlatformOption = Annotated[
    str | None,
    typer.Option("--platform", metavar="PLATFORM", help="linux, macos, windows, android or ios."),
]

MIN_CELL_WIDTH = 14


def one_of(choices: Sequence[T], text: str, what: str) -> T:
    for choice in choices:
        if choice == text.lower():
            return choice
    raise BadInput(f"there is no {what} {text!r}; choose from {', '.join(choices)}")


app = new_app()


@app.command(
    cls=Command, epilog=examples("turnout capabilities", "turnout capabilities --platform android")
)
def capabilities(
    ctx: typer.Context,
    engine: EngineOption = None,
    platform: PlatformOption = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a Markdown table.")] = False,
) -> None:
    """Show what each engine can express on each platform."""
    from turnout.convert.exporting import capabilities as table

    engines, platforms = table.ENGINES, table.PLATFORMS
    if engine is not None:
        engines = (one_of(engines, engine, "engine"),)
    if platform is not None:
        platforms = (one_of(platforms, platform, "platform"),)
    if ctx.meta.get(JSON_OPTION):
        if markdown:
            raise BadInput("choose --json or --markdown")
        output.say_json(
            [
                {"engine": name, "platform": system, "capability": key, "label": row.label}
                | row.cell(name, system)._asdict()
                for name in engines
                for system in platforms
                for key, row in table.TABLE.items()
            ]
        )
    elif markdown:
        for line in table.markdown(engines, platforms):
            output.say(line)
    else:
        output.table(_wrapped(table.matrix(engines, platforms)))


def _wrapped(rows: list[list[str]]) -> Iterator[tuple[str, ...]]:
    """Long cells continue below, so that the columns fit the terminal."""
    room = shutil.get_terminal_size((120, 0)).columns - max(len(row[0]) for row in rows)
    width = min(max(room // (len(rows[0]) - 1) - 2, MIN_CELL_WIDTH), output.MAX_COLUMN_WIDTH)
    for label, *cells in rows:
        lines = (textwrap.wrap(cell, width) for cell in cells)
        yield from zip_longest([label], *lines, fillvalue="")
