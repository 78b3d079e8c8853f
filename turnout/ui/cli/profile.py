"""`profile`: named sets of rules, presets, and files to share them by."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from turnout.config import edits
from turnout.control.messages import MAX_PROFILE_BYTES, Outline, ProfileImport
from turnout.core.errors import BadInput, Failure
from turnout.core.terms import TUNNEL
from turnout.ui.cli import completion, editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.installed_apps import parse_categories, route_categories
from turnout.ui.cli.invocation import Invocation, is_same_file, label_of, read_input

group = new_app(
    epilog=examples(
        "turnout profile save travel",
        "turnout profile use travel",
        "turnout profile preset privacy",
    )
)
app = new_app()
app.add_typer(
    group,
    name="profile",
    help="Keep sets of rules and switch between them.\n\n`default` is the split_tunnel section.",
)

ExistingProfile = Annotated[
    str,
    typer.Argument(metavar="NAME", help="A profile's name.", autocompletion=completion.profiles),
]
Force = Annotated[bool, typer.Option("--force", help="Replace what already has that name.")]
OwnName = Annotated[str | None, typer.Option("--as", metavar="NAME", help="The profile's name.")]


@group.command("list", cls=Command, epilog=examples("turnout profile list --json"))
def list_profiles(ctx: typer.Context) -> None:
    """List the profiles; * marks the one in use."""
    invocation = Invocation(ctx)
    outline = invocation.outline()
    reports, rows = [], [["", "NAME", "MODE", "RULES"]]
    for name, profile in outline.profiles.items():
        active = name == outline.active
        count = len(outline.rules if active else profile.rules)
        settings = {"enabled": profile.enabled, "mode": profile.mode, "rules": count}
        reports.append({"name": name, "active": active, **settings})
        rows.append(
            ["*" * active, name, profile.mode if profile.enabled else "disabled", str(count)]
        )
    if invocation.json:
        output.say_json(reports)
    else:
        output.table(rows)


@group.command(cls=Command, epilog=examples("turnout profile use default"))
def use(ctx: typer.Context, name: ExistingProfile) -> None:
    """Switch to a profile."""
    editing.apply(Invocation(ctx), edits.UseProfile(name))


@group.command(cls=Command, epilog=examples("turnout profile save travel"))
def save(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The copy's name.")],
    force: Force = False,
) -> None:
    """Copy the mode and the permanent rules that are in use to a profile."""
    editing.apply(Invocation(ctx), edits.SaveProfile(name, force))


@group.command(cls=Command, epilog=examples("turnout profile delete travel"))
def delete(ctx: typer.Context, name: ExistingProfile) -> None:
    """Delete a profile that is not in use."""
    editing.apply(Invocation(ctx), edits.DeleteProfile(name))


@group.command(
    cls=Command,
    epilog=examples("turnout profile export", "turnout profile export travel -o travel.yaml"),
)
def export(
    ctx: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", help="By default, the one in use.", autocompletion=completion.profiles
        ),
    ] = None,
    file: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write it to a file.")
    ] = None,
    with_nodes: Annotated[
        bool, typer.Option("--with-nodes", help="Add the nodes it uses, with their secrets.")
    ] = False,
    force: Force = False,
) -> None:
    """Print a profile as a file that `profile import` reads."""
    from turnout.config import sharing
    from turnout.control.profile_files import profile_named

    invocation = Invocation(ctx)
    outline = invocation.outline()
    name = outline.active if name is None else name
    contents, secrets = profile_named(outline, name), {}
    if with_nodes:
        if not os.access(invocation.config_path, os.R_OK):
            raise Failure(f"--with-nodes needs to read {invocation.config_path}: run it with sudo")
        names = sharing.nodes_needed(contents)
        if outline.selected is not None and TUNNEL in sharing.actions_of(contents):
            names.insert(0, outline.selected)
        secrets = sharing.node_secrets(invocation.config_path, names)
    data = sharing.export_data(name, contents, secrets)
    if file not in (None, "-"):
        _write_export(invocation, Path(str(file)), sharing.export_text(data), force)
        if invocation.json:
            output.say_json({"profile": name, "file": file, "nodes": list(secrets)})
        else:
            output.say(f"Wrote profile {name} to {file}.")
    else:
        if secrets:
            _close_redirected_output()
        if invocation.json:
            output.say_json(data)
        else:
            sys.stdout.buffer.write(sharing.export_text(data).encode())
    if secrets:
        output.warn(f"the export holds the secrets of {', '.join(secrets)}: keep it private")


@group.command(
    "import",
    cls=Command,
    epilog=examples(
        "turnout profile import travel.yaml",
        "turnout profile import travel.yaml --as trip --map office=home",
    ),
)
def import_profile(
    ctx: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE|-", help="An export, or - for stdin.")],
    name: OwnName = None,
    maps: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="OLD=NEW", help="Use your node or action NEW for its OLD."),
    ] = None,
    with_nodes: Annotated[
        bool, typer.Option("--with-nodes", help="Also add the nodes that the file holds.")
    ] = False,
    force: Force = False,
) -> None:
    """Add a profile from an export, without switching to it."""
    from turnout.control.profile_files import plan_import

    invocation, renames = Invocation(ctx), _renames(maps or [])
    path = label_of(file)
    text = _read_import(file, path)
    wanted = ProfileImport(text, name, force, renames=renames, with_nodes=with_nodes)
    plan = plan_import(invocation.outline(), wanted, path)
    editing.apply(invocation, *plan.edits)
    for hint in plan.hints:
        output.hint(hint)
    output.warn(*plan.warnings)


@group.command(
    cls=Command,
    epilog=examples(
        "turnout profile preset",
        "turnout profile preset privacy",
        "turnout profile preset work --via office --force",
    ),
)
def preset(
    ctx: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[PRESET]", help="Without one, they are listed.")
    ] = None,
    via: Annotated[
        str,
        typer.Option(
            metavar="ACTION", help="tunnel, or a node.", autocompletion=completion.actions
        ),
    ] = TUNNEL,
    own_name: OwnName = None,
    force: Force = False,
) -> None:
    """Build a profile from the installed apps, and switch to it.

    The apps in the preset's categories take the tunnel; everything else goes direct.
    """
    from turnout.apps.choices import all_presets, preset_profile
    from turnout.config.loader import no_such

    invocation = Invocation(ctx)
    outline = invocation.outline()
    presets = all_presets(outline.presets)
    if name is None:
        if invocation.json:
            output.say_json([{"name": n, "categories": list(c)} for n, c in presets.items()])
        else:
            output.table([["NAME", "CATEGORIES"], *([n, ", ".join(c)] for n, c in presets.items())])
        return
    if name.lower() not in presets:
        raise BadInput(f"{no_such('preset', name, presets)}; `turnout profile preset` lists them")
    _check_action(via, outline)
    contents = preset_profile(route_categories(presets[name.lower()], via))
    profile = own_name or name.lower()
    editing.apply(invocation, edits.PutProfile(profile, contents, force), edits.UseProfile(profile))


@group.command("save-preset", cls=Command, epilog=examples("turnout profile save-preset fun media"))
def save_preset(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The preset's name.")],
    categories: Annotated[
        list[str], typer.Argument(metavar="CATEGORY...", help="Those that take the tunnel.")
    ],
    force: Force = False,
) -> None:
    """Save a preset of your own."""
    saving = edits.SavePreset(name.lower(), parse_categories(categories), force)
    editing.apply(Invocation(ctx), saving)


def _check_action(action: str, outline: Outline) -> None:
    from turnout.config.loader import no_such

    if action != TUNNEL and action not in outline.nodes:
        raise BadInput(f"--via takes tunnel or a node: {no_such('node', action, outline.nodes)}")


def _renames(maps: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in maps:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not old or not new or renames.setdefault(old, new) != new:
            raise BadInput("--map takes OLD=NEW, once for each OLD, as in --map office=home")
    return renames


def _read_import(file: str, path: Path) -> str:
    from turnout.config.source import decode_source
    from turnout.control.profile_files import check_size

    data = read_input(file, MAX_PROFILE_BYTES)
    check_size(len(data), path)
    return decode_source(data, path).text


def _write_export(invocation: Invocation, path: Path, text: str, force: bool) -> None:
    from turnout.storage.files import write_atomically

    if is_same_file(str(path), invocation.config_path):
        raise BadInput(f"{path} is the configuration itself: pick another name")
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a regular file: pick another name, or leave out --output")
    if os.path.lexists(path) and not force:
        raise BadInput(f"{path} already exists: pick another name, or add --force")
    try:
        write_atomically(path, text.encode())
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None


def _close_redirected_output() -> None:
    """A shell makes the file behind `>` readable by everyone."""
    import stat

    descriptor = sys.stdout.fileno()
    if sys.platform != "win32" and stat.S_ISREG(os.fstat(descriptor).st_mode):
        try:
            os.fchmod(descriptor, 0o600)
        except OSError as error:
            output.warn(f"cannot make the output file private: {error.strerror}")
