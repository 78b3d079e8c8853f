"""Flows, the log, and what is counted from them."""

from turnout.control import routes
from turnout.control.activity_messages import FlowQuery
from turnout.control.messages import FlowInfo, LogEntry, LogQuery
from turnout.daemon.handlers.registry import Call, handles


@handles(routes.FLOWS)
async def flows(call: Call, query: FlowQuery) -> list[FlowInfo]:
    return await call.daemon.flows()


@handles(routes.LOG)
async def log(call: Call, query: LogQuery) -> list[LogEntry]:
    return call.daemon.log(query.after, query.limit)
