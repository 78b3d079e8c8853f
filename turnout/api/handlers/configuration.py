"""The daemon's state and its file."""

import asyncio
from pathlib import Path

import msgspec

from turnout.api.handlers.registry import Call, handles
from turnout.config.edits import EditRequest
from turnout.control import routes
from turnout.control.messages import Applied, Outline, Status
from turnout.control.outline import outline_of
from turnout.control.routes import Document, Nothing
from turnout.control.rule_messages import ProfileFile, ProfileImport, ProfileQuery
from turnout.control.setup_messages import Setup
from turnout.core.errors import BadInput


@handles(routes.OPENAPI)
async def openapi(call: Call, _: Nothing) -> Document:
    from turnout.control.openapi import describe_api

    return Document("application/json", msgspec.json.encode(await asyncio.to_thread(describe_api)))


@handles(routes.STATUS)
async def status(call: Call, _: Nothing) -> Status:
    return await call.daemon.status()


@handles(routes.OUTLINE)
async def outline(call: Call, _: Nothing) -> Outline:
    return outline_of(call.daemon.config)


@handles(routes.RELOAD)
async def reload(call: Call, _: Nothing) -> Applied:
    return await call.daemon.reload()


@handles(routes.EDIT)
async def edit(call: Call, request: EditRequest) -> Applied:
    return await _edit(call, request)


async def _edit(call: Call, request: EditRequest) -> Applied:
    from turnout.config.node_edits import refuse_listeners

    await asyncio.to_thread(refuse_listeners, request.edits)
    return await call.daemon.edit(request)


@handles(routes.SETUP)
async def setup(call: Call, _: Nothing) -> Setup:
    from turnout.api import first_run

    return await asyncio.to_thread(first_run.setup_of, call.daemon.config)


@handles(routes.EXPORT_PROFILE)
async def export_profile(call: Call, query: ProfileQuery) -> ProfileFile:
    from turnout.config.sharing import export_data, export_text
    from turnout.control.profile_files import profile_named

    def export() -> str:
        contents = profile_named(outline_of(call.daemon.config), query.name)
        return export_text(export_data(query.name, contents, nodes={}))

    return ProfileFile(query.name, await asyncio.to_thread(export))


@handles(routes.IMPORT_PROFILE)
async def import_profile(call: Call, wanted: ProfileImport) -> Applied:
    from turnout.control.profile_files import naming_fields, plan_import

    here = outline_of(call.daemon.config)
    try:
        plan = await asyncio.to_thread(plan_import, here, wanted, Path("the import"))
        applied = await _edit(call, EditRequest(plan.edits, wanted.revision))
    except BadInput as error:
        raise BadInput(naming_fields(str(error))) from None
    warnings = [*map(naming_fields, plan.warnings), *applied.warnings]
    return msgspec.structs.replace(applied, summary=applied.summary + plan.hints, warnings=warnings)
