"""Everything that a configuration has downloaded and kept fresh."""

from collections.abc import Collection

from turnout.config.model import GEODATA, Config
from turnout.config.set_sources import list_feeds
from turnout.config.subscription_feeds import PREFIX, subscription_feeds
from turnout.config.tree import show_key
from turnout.core.errors import BadInput
from turnout.storage.downloads import Feed


def feeds_of(config: Config, also: Collection[str] = ()) -> list[Feed]:
    """`also` may name geodata that no rule uses."""
    return [*subscription_feeds(config), *list_feeds(config, also)]


def feeds_named(config: Config, names: Collection[str]) -> list[Feed]:
    """Those in use if no name is given. A list's name needs no `list:`."""
    if not names:
        return feeds_of(config)
    feeds = {feed.name: feed for feed in feeds_of(config, GEODATA)}
    chosen = {}
    for name in names:
        if feed := feeds.get(f"list:{name}") or feeds.get(name) or feeds.get(PREFIX + name):
            chosen[feed.name] = feed
        elif name not in GEODATA and name.removeprefix("list:") not in config.lists:
            raise BadInput(f"there is no list named {show_key(name)}; see `turnout list show`")
    return list(chosen.values())
