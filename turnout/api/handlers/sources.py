"""Nodes, lists and their downloads."""

import asyncio

from turnout.api.handlers.registry import Call, handles
from turnout.control import routes
from turnout.control.lists import describe_lists
from turnout.control.messages import (
    ListInfo,
    ListQuery,
    NodeTest,
    NodeTestRequest,
    Transfer,
    UpdateRequest,
)
from turnout.control.routes import Nothing


@handles(routes.TEST_NODES)
async def test_nodes(call: Call, request: NodeTestRequest) -> list[NodeTest]:
    return await call.daemon.test_nodes(request)


@handles(routes.LISTS)
async def lists(call: Call, query: ListQuery) -> list[ListInfo]:
    return await asyncio.to_thread(describe_lists, call.daemon.config, query.name)


@handles(routes.UPDATE)
async def update(call: Call, wanted: UpdateRequest) -> list[Transfer]:
    return call.daemon.refresher.update(wanted.names, wanted.only_missing)


@handles(routes.TRANSFERS)
async def transfers(call: Call, _: Nothing) -> list[Transfer]:
    return call.daemon.refresher.transfers()
