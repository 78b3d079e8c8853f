"""Updates subscriptions for a command, and shows their nodes, quota, expiry and notices."""

from collections.abc import Sequence

from turnout.control.messages import Status, SubscriptionStatus, Transfer
from turnout.core.errors import BadInput, Failure
from turnout.ui.cli import fetching, output
from turnout.ui.cli.invocation import Invocation


def statuses(invocation: Invocation, daemon: Status | None) -> list[SubscriptionStatus]:
    if daemon:
        return daemon.subscriptions
    from turnout.config.members import read_accounts
    from turnout.control.accounts import subscription_statuses

    config = invocation.load()
    return subscription_statuses(config, read_accounts(config))


def update(invocation: Invocation, names: Sequence[str]) -> dict[str, Transfer]:
    """Downloads those with a URL, and has a daemon read the files of the others again."""
    daemon = invocation.own_daemon()
    files = _files(invocation, daemon)
    outcomes = {name: Transfer(name=f"subscription:{name}", done=True) for name in names}
    if daemon and files.intersection(names):
        try:
            invocation.client.reload()
        except (BadInput, Failure) as error:
            for name in files.intersection(names):
                outcomes[name].error = str(error)
    if remote := [name for name in names if name not in files]:
        transfers = fetching.fetch(invocation, [outcomes[name].name for name in remote])
        outcomes.update(zip(remote, transfers, strict=True))
    return outcomes


def fetch_added(invocation: Invocation, name: str) -> None:
    if name not in _files(invocation, invocation.own_daemon()):
        for transfer in fetching.fetch(invocation, [f"subscription:{name}"], only_missing=True):
            if error := transfer.error:
                raise Failure(f"subscription {name} was added, but cannot be fetched: {error}")
    report(invocation, [name])


def report(invocation: Invocation, names: Sequence[str], failed: Sequence[str] = ()) -> None:
    """The account of one that `failed` is shown too, since it often tells why."""
    from turnout.config.subscriptions import member_warnings

    daemon = invocation.own_daemon()
    for status in statuses(invocation, daemon):
        if status.name in names:
            if not invocation.json:
                verb = "still has" if status.name in failed else "has"
                output.say(
                    f"Subscription {status.name} {verb} {output.count(status.nodes, 'node')}."
                )
                show(status)
            output.warn(*status.warnings)
    warnings = daemon.warnings if daemon else member_warnings(invocation.load())
    output.warn(*(w for w in warnings if any(f" subscription {name}: " in w for name in names)))


def show(status: SubscriptionStatus) -> None:
    from turnout.control.accounts import describe_account

    if account := describe_account(status):
        output.say(f"Account at {status.name}: {account}.")
    for notice in status.notices:
        output.say(f"Notice from {status.name}: {notice}")


def _files(invocation: Invocation, daemon: Status | None) -> set[str]:
    return {each.name for each in statuses(invocation, daemon) if each.every is None}
