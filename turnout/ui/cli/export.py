"""`export`: the active profile as another engine's configuration."""

import contextlib
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.core.errors import BadInput
from turnout.ui.cli import output
from turnout.ui.cli.capabilities import ENGINE_HELP, PlatformOption, one_of
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.installed_apps import cached_catalog
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.model import Config
    from turnout.convert.exporting.export import Exporting

MAX_QR_BYTES = 2953  # the largest code, with the least error correction

app = new_app()


@app.command(
    cls=Command,
    epilog=examples(
        "turnout export xray -o xray.json",
        "turnout export sing-box --platform windows --tun",
        "turnout export wireguard --platform android --qr",
    ),
)
def export(
    ctx: typer.Context,
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help=ENGINE_HELP)],
    platform: PlatformOption = None,
    tun: Annotated[bool, typer.Option("--tun", help="Capture the whole device.")] = False,
    proxy: Annotated[bool, typer.Option("--proxy", help="Listen where `proxy` says.")] = False,
    qr: Annotated[bool, typer.Option("--qr", help="Show WireGuard's as a QR code.")] = False,
    file: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write a private file.")
    ] = None,
) -> None:
    """Print the active profile as a config for Xray, sing-box or WireGuard.

    The config holds the nodes' secrets. If the engine cannot express a rule, nothing is exported
    and the status is 2. The oldest version of the engine that runs it is named on standard error.
    """
    if tun and proxy:
        raise BadInput("choose --tun or --proxy")
    if qr and engine.lower() != "wireguard":
        raise BadInput("only the WireGuard apps read a config from a QR code")
    invocation = Invocation(ctx)
    if qr and invocation.json and file is None:
        raise BadInput("choose --qr or --json")
    config = invocation.load(must_exist=True)
    exporting = prepare(config, engine, platform, tun if tun or proxy else None)
    text, warnings = exporting.render(), exporting.warnings()
    data = _qr_code(text, Path(file or "").suffix.lower()) if qr else text.encode()
    report = {
        "warnings": warnings,
        "min_version": exporting.min_version(),
        "build_tags": sorted(exporting.build_tags()),
    }
    if file is not None:
        _save(Path(file), data, config)
        if invocation.json:
            output.say_json({"file": file, **report})
        else:
            output.hint(f"Wrote {file}.")
    elif invocation.json and engine.lower() == "wireguard":  # the others are JSON already
        output.say_json({"config": text, "warnings": warnings})
    else:
        sys.stdout.buffer.write(data)
    if requirement := exporting.requirement():
        output.hint(requirement)
    output.warn(*warnings)


def prepare(config: "Config", engine: str, platform: str | None, tun: bool | None) -> "Exporting":
    from turnout.convert.exporting.capabilities import ENGINES, PLATFORMS
    from turnout.convert.exporting.export import Exporting, this_platform

    system = this_platform() if platform is None else one_of(PLATFORMS, platform, "platform")
    chosen = one_of(ENGINES, engine, "engine")
    return Exporting(config, chosen, system, tun, lambda: cached_catalog().apps())


def _qr_code(text: str, suffix: str) -> bytes:
    import segno

    text = text.replace(", ", ",").replace(" = ", "=")
    if len(text) > MAX_QR_BYTES:
        raise BadInput(
            f"the config has {len(text):,} bytes, and a QR code holds {MAX_QR_BYTES:,};"
            " use fewer addresses, or leave out --qr and import the file"
        )
    code = segno.make_qr(text, error="L")
    if suffix in (".png", ".svg"):
        image = io.BytesIO()
        code.save(image, kind=suffix[1:], scale=6, light="white")
        return image.getvalue()
    drawing = io.StringIO()
    code.terminal(drawing, compact=True)
    return drawing.getvalue().encode()


def _save(path: Path, data: bytes, config: "Config") -> None:
    from turnout.nodes.wireguard import MAX_FILE_BYTES, parse_wg_quick
    from turnout.storage.files import write_atomically

    if path.exists():
        if not path.is_file():
            raise BadInput(f"{path} is not a regular file")
        if path.samefile(config.path):
            raise BadInput(f"{path} is the configuration itself; choose another name")
        with path.open("rb") as existing:
            old, node = existing.read(MAX_FILE_BYTES), None
        with contextlib.suppress(ValueError):
            node = parse_wg_quick(old.decode())
        if old != data and node in config.nodes.values():
            raise BadInput(f"{path} defines one of the nodes; choose another name")
    write_atomically(path, data)
