"""The engine and the platform that a command is asked about."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import typer

from turnout.core.errors import BadInput

T = TypeVar("T", bound=str)

ENGINE_HELP = "xray, sing-box or wireguard."
EngineOption = Annotated[str | None, typer.Option("--engine", metavar="ENGINE", help=ENGINE_HELP)]
PlatformOption = Annotated[
    str | None,
    typer.Option("--platform", metavar="PLATFORM", help="linux, macos, windows, android or ios."),
]


def one_of(choices: Sequence[T], text: str, what: str) -> T:
    for choice in choices:
        if choice == text.lower():
            return choice
    raise BadInput(f"there is no {what} {text!r}; choose from {', '.join(choices)}")
