"""Handlers that list, check, propose and explain rules."""

import asyncio
from collections.abc import Iterator
from ipaddress import ip_address

from turnout.api.handlers import Call, handles
from turnout.control import routes
from turnout.control.messages import (
    MAX_EXPLAIN_BATCH,
    ExplainOutcome,
    ExplainQuery,
    FlowInfo,
    Proposal,
    RuleCheck,
    RuleDraft,
    Rules,
)
from turnout.control.routes import Nothing
from turnout.core.addresses import as_address
from turnout.core.conditions import PREFIXES, parse_network
from turnout.core.errors import BadInput
from turnout.core.grammar import parse_rule
from turnout.core.names import normalise_name, registrable
from turnout.core.rules import AddressIn, Test, leaves_of
from turnout.core.text import printable

MAX_CONCURRENT_EXPLAINS = 32  # for each request; any of them may wait for a resolver


def propose_rules(flow: FlowInfo) -> list[Proposal]:
    """Conditions that match the flow, likeliest first. What no rule can express is left out."""
    proposals: dict[str, Proposal] = {}
    for label, *wanted in _candidates(flow):
        try:
            tests = [_test(prefix, value) for prefix, value in wanted]
            rule = parse_rule(" ".join(map(str, tests)))
        except ValueError:
            continue
        if set(leaves_of(rule.condition)) == set(tests):  # the text means what it was made from
            proposals.setdefault(rule.text, Proposal(printable(label), rule.text))
    return list(proposals.values())


def _candidates(flow: FlowInfo) -> Iterator[tuple[str, *tuple[tuple[str, str], ...]]]:
    """A label, then each condition as a prefix and its value."""
    name, place = _plain_name(flow.name), None
    if name:
        if site := registrable(name):
            yield f"All of {site}", ("domain", site)
        yield f"Only {name}", (place := ("full", name))
    if address := as_address(flow.address or ""):
        yield f"The address {address}", ("", address)
        place = place or ("", address)
    if app := flow.app_id or flow.app:
        yield f"Everything from {flow.app or app}", ("app", app)
        if place:
            yield f"{flow.app or app}, to {place[1]} only", ("app", app), place
    source = as_address(flow.client.rpartition(":")[0].strip("[]"))
    if source and not ip_address(source).is_loopback:
        yield f"Everything from {source}", ("from", source)
    if flow.transport in ("tcp", "udp"):
        if place:
            yield f"{place[1]}, port {flow.port} only", place, ("port", str(flow.port))
        yield f"Port {flow.port}, anywhere", ("port", str(flow.port))


def _plain_name(name: str | None) -> str | None:
    try:
        return normalise_name(name) if name else None
    except ValueError:
        return None


def _test(prefix: str, value: str) -> Test:
    return PREFIXES[prefix](value) if prefix else AddressIn(parse_network(value))


@handles(routes.RULES)
async def rules(call: Call, _: Nothing) -> Rules:
    from turnout.control.rules import rules_of

    hits = dict(call.daemon.activity.hits())
    return await asyncio.to_thread(rules_of, call.daemon.config, hits, call.daemon.attachment)


@handles(routes.CHECK_RULE)
async def check(call: Call, draft: RuleDraft) -> RuleCheck:
    from turnout.control.rules import check_rule

    return await asyncio.to_thread(check_rule, call.daemon.config, draft)


@handles(routes.PROPOSE_RULES)
async def propose(call: Call, flow: FlowInfo) -> list[Proposal]:
    return propose_rules(flow)


@handles(routes.EXPLAIN)
async def explain(call: Call, queries: list[ExplainQuery]) -> list[ExplainOutcome]:
    if len(queries) > MAX_EXPLAIN_BATCH:
        raise BadInput(f"a request may hold at most {MAX_EXPLAIN_BATCH} queries")
    outcomes = [ExplainOutcome() for _ in queries]
    pending = zip(queries, outcomes, strict=True)

    async def work() -> None:
        for query, outcome in pending:
            try:
                outcome.explanation = await call.daemon.explain(query)
            except BadInput as error:
                outcome.error = str(error)
            await asyncio.sleep(0)  # traffic goes on during a long batch

    await asyncio.gather(*(work() for _ in queries[:MAX_CONCURRENT_EXPLAINS]))
    return outcomes
