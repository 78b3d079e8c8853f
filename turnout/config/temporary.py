"""Rules that end: how the end is written, and a configuration once some have ended."""

from dataclasses import replace
from datetime import UTC, datetime

from turnout.config.model import Config, Profile


def parse_end(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError("must be a date and time such as 2030-01-31T18:00:00Z") from None
    if moment.tzinfo is None:
        raise ValueError("needs a time and its zone, as in 2030-01-31T18:00:00Z (Z is UTC)")
    return moment.timestamp()


def show_end(end: float) -> str:
    return datetime.fromtimestamp(end, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def next_end(config: Config) -> float | None:
    return min(
        (end for profile in _profiles(config) for end in profile.ends.values()), default=None
    )


def lists_expired(config: Config) -> bool:
    """Whether the file still held rules that had ended when it was read."""
    return any(profile.expired for profile in _profiles(config))


def without_expired(config: Config, now: float) -> Config:
    profiles = {name: _unexpired(profile, now) for name, profile in config.profiles.items()}
    return replace(config, split_tunnel=_unexpired(config.split_tunnel, now), profiles=profiles)


def _profiles(config: Config) -> list[Profile]:
    return [config.split_tunnel, *config.profiles.values()]


def _unexpired(profile: Profile, now: float) -> Profile:
    ends = profile.ends
    kept = [at for at in range(len(profile.rules)) if at not in ends or ends[at] > now]
    return replace(
        profile,
        rules=tuple(profile.rules[at] for at in kept),
        lines=tuple(profile.lines[at] for at in kept),
        ends={new: ends[at] for new, at in enumerate(kept) if at in ends},
        expired=profile.expired + len(profile.rules) - len(kept),
        engines={name: _unexpired(engine, now) for name, engine in profile.engines.items()},
    )
