"""`explain`: which rule wins for a target, and why."""

import getpass
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from turnout.control.messages import MAX_EXPLAIN_BATCH, ExplainOutcome, ExplainQuery, Explanation
from turnout.core.errors import BadInput
from turnout.core.terms import APP_PROTOCOLS
from turnout.ui.cli import fetching, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.router.standalone import OfflineExplainer

MAX_LINE_BYTES = 16 * 1024
READ_BYTES = 64 * 1024
RESOLVING_BATCH = 64  # each of them may wait for a resolver's timeout

Ask = Callable[[Sequence[ExplainQuery]], list[ExplainOutcome]]

app = new_app()


@app.command(
    cls=Command,
    epilog=examples(
        "turnout explain https://www.example.com/login",
        "turnout explain 192.0.2.7 --port 53 --udp",
        "turnout explain - --json --no-resolve < names.txt",
    ),
)
def explain(
    ctx: typer.Context,
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET", help="A name, an address or a URL; - reads one target a line."
        ),
    ],
    ip: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Take the name to have this address.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="The destination port.")] = None,
    udp: Annotated[bool, typer.Option("--udp", help="Judge a UDP flow, not a TCP one.")] = False,
    program: Annotated[
        str | None, typer.Option("--app", metavar="PATH", help="The program that connects.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="ADDRESS", help="The source address, MAC or device."),
    ] = None,
    source_port: Annotated[int | None, typer.Option(metavar="N", help="The client's port.")] = None,
    protocol: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"What the first bytes show: {', '.join(APP_PROTOCOLS)}."
        ),
    ] = None,
    no_resolve: Annotated[
        bool, typer.Option("--no-resolve", help="Ask no resolver, and fetch no list.")
    ] = False,
) -> None:
    """Show which rule wins for a target, and why.

    The daemon answers when it runs this configuration file; otherwise the file alone does.
    --json prints one object a line.
    """
    if port is not None and not 1 <= port <= 65535:
        raise BadInput(f"--port takes 1 to 65535, not {port}")
    if source_port is not None and not 1 <= source_port <= 65535:
        raise BadInput(f"--source-port takes 1 to 65535, not {source_port}")
    spoken = next((each for each in APP_PROTOCOLS if each == (protocol or "").lower()), None)
    if protocol is not None and spoken is None:
        raise BadInput(f"--protocol takes one of {', '.join(APP_PROTOCOLS)}")
    invocation = Invocation(ctx)
    query = from_program(ExplainQuery(target, ip, port, udp, None, source, not no_resolve), program)
    query = replace(query, protocol=spoken, source_port=source_port)
    show = output.say_json if invocation.json else partial(_show, str(invocation.config_path))
    with _explainer(invocation, may_fetch=not no_resolve) as ask:
        if target == "-":
            all_good = _explain_lines(ask, query, show)
            raise typer.Exit(0 if all_good else 2)
        (outcome,) = ask([query])
        if outcome.explanation is None:
            raise BadInput(outcome.error)
        show(outcome.explanation)


def from_program(query: ExplainQuery, program: str | None) -> ExplainQuery:
    """The query as this user's. The program is looked up here, since the daemon does not look."""
    if sys.platform == "win32":
        from turnout.apps.process_model import number_of

        uid = number_of(getpass.getuser())
    else:
        uid = os.getuid()
    if program and (os.sep in program or shutil.which(program)):
        program = os.path.abspath(shutil.which(program) or program)
    paths: list[str] = []
    if program and os.path.isabs(program):
        from turnout.apps.owners.matching import paths_behind

        paths = paths_behind(program)
    return replace(query, app=program, uid=uid, app_paths=paths)


@contextmanager
def _explainer(invocation: Invocation, may_fetch: bool) -> Iterator[Ask]:
    if invocation.own_daemon_if_reachable():
        yield invocation.client.explain
        return
    from turnout.config.members import with_members
    from turnout.router.standalone import OfflineExplainer

    config = invocation.load()
    if may_fetch:
        for transfer in fetching.fetch_needed(config):
            if transfer.error:
                output.warn(f"{transfer.name} cannot be fetched: {transfer.error}")
        config = with_members(config)
    with OfflineExplainer(config) as explainer:
        yield partial(_ask_offline, explainer)


def _ask_offline(
    explainer: "OfflineExplainer", queries: Sequence[ExplainQuery]
) -> list[ExplainOutcome]:
    try:
        return [ExplainOutcome(explanation) for explanation in explainer.explain(queries)]
    except BadInput as error:
        if len(queries) == 1:
            return [ExplainOutcome(error=str(error))]
    # One bad target fails its whole batch: halve the batch until that target stands alone.
    half = len(queries) // 2
    return _ask_offline(explainer, queries[:half]) + _ask_offline(explainer, queries[half:])


def _explain_lines(ask: Ask, template: ExplainQuery, show: Callable[[Explanation], None]) -> bool:
    all_good = True
    for batch in _batches(RESOLVING_BATCH if template.resolve else MAX_EXPLAIN_BATCH):
        queries = [replace(template, target=line) for _, line in batch if isinstance(line, str)]
        outcomes = iter(ask(queries) if queries else [])
        for number, line in batch:
            outcome = next(outcomes) if isinstance(line, str) else ExplainOutcome(error=str(line))
            if outcome.explanation is None:
                output.error(f"stdin:{number}: {outcome.error}")
                all_good = False
            else:
                show(outcome.explanation)
        sys.stdout.flush()
    return all_good


def _batches(size: int) -> Iterator[list[tuple[int, str | BadInput]]]:
    """Numbered targets, as soon as they arrive: the writer may be waiting for an answer."""
    first_number = 1
    for lines in _arriving_lines():
        numbered = enumerate(map(_target, lines), first_number)
        targets = [(number, target) for number, target in numbered if target]
        first_number += len(lines)
        for start in range(0, len(targets), size):
            yield targets[start : start + size]


def _arriving_lines() -> Iterator[list[bytes]]:
    unfinished = b""
    while chunk := os.read(sys.stdin.fileno(), READ_BYTES):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        unfinished = unfinished[: MAX_LINE_BYTES + 1]
        yield lines
    yield [unfinished]


def _target(line: bytes) -> str | BadInput:
    if len(line) > MAX_LINE_BYTES:
        return BadInput(f"the line is longer than {MAX_LINE_BYTES} bytes")
    try:
        return line.decode().removeprefix("\ufeff").strip()
    except UnicodeDecodeError:
        return BadInput("the line is not valid UTF-8")


def _show(config: str, found: Explanation) -> None:
    cause = f" ({found.overruled})" if found.overruled else ""
    output.say(f"{found.target} -> {output.route(found.action, found.node)}{cause}")
    details = [
        ("rule", _winner(config, found)),
        *(("entry", entry) for entry in found.entries),
        ("name", found.name if found.name != found.target else None),
        ("address", found.address if found.address != found.target else None),
        ("resolver", found.resolver),
        ("upstream", found.upstream),
        ("refused", found.refused),
        *(("note", output.with_flag(note)) for note in found.notes),
    ]
    for label, text in details:
        if text:
            output.say(f"  {label:<8}  {text}")


def _winner(config: str, found: Explanation) -> str:
    if found.rule is not None:
        place = f"{config}:{found.line}" if found.line else config
        return f"{found.rule}: {found.rule_text} ({place})"
    if found.reason == "private":
        return "none matched; private destinations go direct"
    return "none matched; the default applies"
