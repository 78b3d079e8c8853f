"""The real router and direct dialer on loopback, with names from a table."""

import contextlib
from pathlib import Path

from turnout.apps.owners.lookup import Owners
from turnout.config.model import Config, Profile
from turnout.core.classifier import Classifier
from turnout.core.grammar import parse_rule
from turnout.core.protocols import Refusal, Refused
from turnout.relay import make_relay
from turnout.router.router import Router, no_firewall
from turnout.router.snapshot import Snapshot
from turnout.upstream.manager import Upstreams


def snapshot_of(rules, mode="inclusive", **settings):
    parsed = tuple(map(parse_rule, rules))
    profile = Profile(mode=mode, rules=parsed, lines=tuple(range(1, len(parsed) + 1)))
    config = Config(Path("config.yaml"), split_tunnel=profile, **settings)
    return Snapshot(config, Classifier(parsed, mode))


class TableResolver:
    def __init__(self, hosts):
        self.hosts, self.asked = hosts, []
        self.ttl = 0  # so that each flow asks

    async def addresses(self, name, route, asker=""):
        self.asked.append((name, route.route))
        found = self.hosts.get(name)
        if found is None:
            raise Refused(Refusal.NO_SUCH_NAME, f"{name} does not exist")
        if isinstance(found, Exception):
            raise found
        return [found] if isinstance(found, str) else found

    async def nearby(self, name, route, asker=""):
        return ()

    def cached(self, name, route):
        found = self.hosts.get(name)
        return ([found] if isinstance(found, str) else found), self.ttl

    def check_ready(self):
        pass

    def describe(self, name, route):
        return f"a table, by {route.route}"


@contextlib.asynccontextmanager
async def loopback_router(
    rules=(), hosts=None, mode="inclusive", make_relay=make_relay, enforce=no_firewall, **settings
):
    async def no_bootstrap(name):
        raise Refused(Refusal.NO_SUCH_NAME, name)

    snapshot = snapshot_of(rules, mode, **settings)
    upstreams, relay = Upstreams(None, no_bootstrap), make_relay()
    await upstreams.apply(snapshot.config.nodes)
    resolver = TableResolver(hosts or {})
    router = Router(
        snapshot,
        upstreams.dialer,
        relay,
        Owners(lambda _uids: []),
        lambda: resolver,
        enforce=enforce,
    )
    try:
        yield router
    finally:
        router.close()
        relay.close()
        await upstreams.close()
