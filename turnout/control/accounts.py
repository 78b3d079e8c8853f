"""Reports each subscription's quota and expiry, and warns before either runs out."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from turnout.control.messages import SubscriptionStatus
from turnout.nodes.account import Account

if TYPE_CHECKING:  # `status` starts faster without it
    from turnout.config.model import Config

LOW_SHARE = 0.1  # of the quota
SOON_SECONDS = 7 * 86_400


def subscription_statuses(
    config: "Config", accounts: Mapping[str, Account]
) -> list[SubscriptionStatus]:
    statuses = []
    for name, subscription in config.subscriptions.items():
        account = accounts.get(name, Account())
        statuses.append(
            SubscriptionStatus(
                name=name,
                nodes=len(subscription.members),
                used=account.used,
                total=account.total,
                expires=account.expires,
                notices=list(account.notices),
                updated=account.updated,
                every=subscription.interval(account) if subscription.url else None,
                warnings=list(account_warnings(name, account, time.time()).values()),
            )
        )
    return statuses


def account_warnings(name: str, account: Account, now: float) -> dict[str, str]:
    """By a key that stays the same while only the figures change."""
    found = {}
    if account.total and account.used is not None:
        left, total = account.total - account.used, _size(account.total)
        if left <= 0:
            found["used up"] = f"has used up its quota of {total}"
        elif left <= LOW_SHARE * account.total:
            found["low"] = f"has only {_size(left)} of its {total} quota left"
    if account.expires and account.expires <= now:
        found["expired"] = f"expired on {_date(account.expires)}"
    elif account.expires and account.expires - now <= SOON_SECONDS:
        found["soon"] = f"expires soon, on {_date(account.expires)}"
    return {key: f"subscription {name} {cause}" for key, cause in found.items()}


def describe_account(status: SubscriptionStatus) -> str:
    """Such as `12.5 GiB of 100 GiB used, expires 2027-03-01`. Empty if nothing is known."""
    parts = []
    if status.used is not None:
        quota = f" of {_size(status.total)}" if status.total else ""
        parts.append(f"{_size(status.used)}{quota} used")
    elif status.total:
        parts.append(f"a quota of {_size(status.total)}")
    if status.expires:
        verb = "expires" if status.expires > time.time() else "expired"
        parts.append(f"{verb} {_date(status.expires)}")
    return ", ".join(parts)


def _size(octets: int) -> str:
    """In powers of two, as providers count their plans."""
    unit, shift = ("GiB", 30) if octets >= 1 << 30 else ("MiB", 20)
    return f"{octets / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).astimezone().date().isoformat()
