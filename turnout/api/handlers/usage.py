"""The lasting totals."""

from turnout.api.handlers import Call, handles
from turnout.control import routes
from turnout.control.messages import UsageQuery, UsageReport


@handles(routes.USAGE_TOTALS)
async def usage_totals(call: Call, query: UsageQuery) -> UsageReport:
    return await call.daemon.usage.report(query)
