"""What the rules are, and what they would do."""

import asyncio

from turnout.api.handlers.registry import Call, handles
from turnout.control import routes
from turnout.control.limits import MAX_EXPLAIN_BATCH
from turnout.control.messages import ExplainOutcome, ExplainQuery, FlowInfo
from turnout.control.proposals import propose_rules
from turnout.control.routes import Nothing
from turnout.control.rule_messages import Proposal, RuleCheck, RuleDraft, Rules
from turnout.control.rules import check_rule, rules_of
from turnout.core.errors import BadInput

MAX_CONCURRENT_EXPLAINS = 32  # for each request; any of them may wait for a resolver


@handles(routes.RULES)
async def rules(call: Call, _: Nothing) -> Rules:
    hits = dict(call.daemon.activity.hits())
    return await asyncio.to_thread(rules_of, call.daemon.config, hits)


@handles(routes.CHECK_RULE)
async def check(call: Call, draft: RuleDraft) -> RuleCheck:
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
