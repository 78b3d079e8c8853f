"""Flows, the log, and what is counted from them."""

from turnout.api.handlers import Call, handles
from turnout.control import routes
from turnout.control.messages import (
    AppStatuses,
    Closed,
    DeviceList,
    EventQuery,
    FlowIds,
    FlowInfo,
    FlowQuery,
    LogEntry,
    LogQuery,
    Notice,
    Totals,
)
from turnout.control.routes import Document, EventStream, Nothing
from turnout.monitoring.metrics import MEDIA_TYPE


@handles(routes.FLOWS)
async def flows(call: Call, query: FlowQuery) -> list[FlowInfo]:
    return await call.daemon.flows(query.owners)


@handles(routes.CLOSE_FLOWS)
async def close_flows(call: Call, request: FlowIds) -> Closed:
    return Closed(await call.daemon.activity.close_flows(request.ids))


@handles(routes.DEVICES)
async def devices(call: Call, _: Nothing) -> DeviceList:
    return await call.daemon.devices.listing()


@handles(routes.LOG)
async def log(call: Call, query: LogQuery) -> list[LogEntry]:
    return call.daemon.log(query.after, query.limit)


@handles(routes.TOTALS)
async def totals(call: Call, _: Nothing) -> Totals:
    return await call.daemon.activity.totals()


@handles(routes.APP_STATUS)
async def app_status(call: Call, _: Nothing) -> AppStatuses:
    return await call.daemon.activity.app_statuses()


@handles(routes.NOTICES)
async def notices(call: Call, _: Nothing) -> list[Notice]:
    return call.daemon.activity.notices.after(0)


@handles(routes.EVENTS)
async def events(call: Call, query: EventQuery) -> EventStream:
    return call.daemon.activity.events.open(query.log, query.changes)


@handles(routes.METRICS)
async def metrics(call: Call, _: Nothing) -> Document:
    return Document(MEDIA_TYPE, await call.daemon.activity.metrics())
