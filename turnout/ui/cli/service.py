"""`service`: starts Turnout with the machine, or when its user logs in."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.core.errors import BadInput, Failure
from turnout.service.layout import Layout
from turnout.storage.paths import state_dir, sudo_user
from turnout.ui.cli import output
from turnout.ui.cli.framework import CONFIG_OPTION, Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.service.install import Manager
    from turnout.service.install_linux import Systemd
    from turnout.service.install_user import UserManager

app = new_app()
service = new_app(help="Run Turnout as a service, for the machine or for you alone.")
app.add_typer(service, name="service")

Root = Annotated[
    str,
    typer.Option(metavar="DIR", help="Change only files, under this folder instead of /."),
]
ForUser = Annotated[
    bool,
    typer.Option("--user", help="Your own service, for the proxy ports. The default without root."),
]


@service.command(
    cls=Command,
    epilog=examples(
        "sudo turnout service install",
        "turnout service install --user",
        "sudo turnout service install --config work.yaml --replace-config",
    ),
)
def install(
    ctx: typer.Context,
    root: Root = "/",
    user: ForUser = False,
    replace_config: Annotated[
        bool,
        typer.Option("--replace-config", help="Replace the service's configuration with yours."),
    ] = False,
) -> None:
    """Install, enable and start the service.

    With root it runs a copy of your configuration and, without the Debian package, a root-owned
    copy of this program. Without root, and on Windows, it runs your own program and file whenever
    you log in. Run the command again after each upgrade.
    """
    layout, invocation = _layout(root), Invocation(ctx)
    if own := _user_manager(layout, user):
        from turnout.service import install_user

        if replace_config:
            raise BadInput("--replace-config is for the machine's service, which needs sudo")
        if layout.config.parent.exists() and sys.platform != "win32":
            raise Failure("the machine's service is installed, and would take the same ports")
        _report(invocation, install_user.install(own, invocation.config_path, invocation.load()))
        return
    manager = _manager(layout)
    from turnout.service.install import install

    is_chosen = CONFIG_OPTION in ctx.meta or os.environ.get("TURNOUT_CONFIG")
    chosen = invocation.config_path if is_chosen else None
    _report(invocation, install(manager, layout, chosen, replace_config))


@service.command(cls=Command, epilog=examples("sudo turnout service uninstall"))
def uninstall(ctx: typer.Context, root: Root = "/", user: ForUser = False) -> None:
    """Stop and remove the service, put the network back and return its configuration to you."""
    layout = _layout(root)
    if own := _user_manager(layout, user):
        _report(Invocation(ctx), _uninstall_own(own, layout))
        return
    manager = _manager(layout)
    from turnout.service.install import uninstall

    _report(Invocation(ctx), uninstall(manager, layout))


@service.command(cls=Command, hidden=True)
def guard(
    ctx: typer.Context,
    stopping: Annotated[bool, typer.Option("--stopping", help="The unit is stopping.")] = False,
) -> None:
    """Close the kill switch if it is on. The guard's unit runs this at boot and at shutdown."""
    _require_linux()
    from turnout.service.guard_linux import close_at_boot, hold_at_shutdown

    invocation, work = Invocation(ctx), hold_at_shutdown if stopping else close_at_boot
    _report(invocation, work(invocation.config_path, state_dir()))


@service.command(cls=Command, hidden=True)
def package_installed(ctx: typer.Context, root: Root = "/") -> None:
    """Move an installed service to the package's new version. The package's postinst runs this."""
    _report(Invocation(ctx), _packaged_service(root).after_package_install())


@service.command(cls=Command, hidden=True)
def package_removing(ctx: typer.Context, root: Root = "/") -> None:
    """Stop the service and put the network back. The package's prerm runs this."""
    _report(Invocation(ctx), _packaged_service(root).before_package_removal())


def _packaged_service(root: str) -> "Systemd":
    layout = _layout(root)
    if sys.platform != "linux" or not layout.packaged or os.geteuid() != 0:
        raise Failure("only the Debian package's own scripts run this")
    from turnout.service.install_linux import Systemd

    return Systemd(layout)


def _uninstall_own(manager: "UserManager", layout: Layout) -> Iterator[str]:
    """Also puts back a proxy setting that a crash has left."""
    from turnout.control.instance import running_pid
    from turnout.service.install_user import uninstall
    from turnout.system_proxy.setting import ProxySetting

    yield from uninstall(manager)
    if layout.staged or running_pid(state := state_dir()):
        return
    if said := ProxySetting.of(state).put_back():
        yield f"The system proxy had been left on. {said}"


def _user_manager(layout: Layout, is_asked_for: bool) -> "UserManager | None":
    """None if the machine's service is meant."""
    if sys.platform == "win32":
        from turnout.service.install_user_windows import SignInEntry

        if layout.staged:
            raise BadInput("--root has no meaning on Windows")
        return SignInEntry(state_dir())
    if sys.platform != "linux":
        if is_asked_for:
            raise Failure("a user's own service needs systemd or Windows")
        return None
    if not is_asked_for and (os.geteuid() == 0 or layout.config.parent.exists()):
        return None
    if sudo_user() is not None:
        raise BadInput("--user is for your own service: run it without sudo")
    from turnout.service.install_user_linux import UserSystemd

    return UserSystemd(layout, state_dir())


def _manager(layout: Layout) -> "Manager":
    if sys.platform == "linux":
        from turnout.service.install_linux import Systemd

        return Systemd(layout)
    if sys.platform == "darwin":
        from turnout.service.install_darwin import Launchd

        return Launchd(layout)
    raise Failure("the service needs systemd or launchd; use `turnout run` here")


def _layout(root: str) -> Layout:
    if not root:
        raise BadInput("--root needs a folder's name")
    return Layout() if root == "/" else Layout(Path(root).resolve())


def _report(invocation: Invocation, steps: Iterable[str]) -> None:
    done: list[str] = []
    try:
        done.extend(steps)  # all of them first: a closed pipe must not stop the work half-way
    finally:
        if invocation.json:
            output.say_json({"done": done})
        else:
            for step in done:
                output.say(step)


def _require_linux() -> None:
    if sys.platform != "linux":
        raise Failure("only Linux can close the kill switch early in the boot")
