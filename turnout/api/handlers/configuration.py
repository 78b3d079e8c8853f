"""Handlers for the status, set-up, edits, profiles, nodes, lists and downloads."""

import asyncio
import ctypes
import os
import sys
from pathlib import Path

import msgspec

from turnout.api.handlers import Call, handles
from turnout.config.edits import EditRequest
from turnout.config.host_support import HAS_HOST, unsupported
from turnout.config.model import Config
from turnout.control import routes
from turnout.control.lists import describe_lists
from turnout.control.messages import (
    Applied,
    ListInfo,
    ListQuery,
    Networks,
    NodeTest,
    NodeTestRequest,
    Outline,
    ProfileFile,
    ProfileImport,
    ProfileQuery,
    Setup,
    Status,
    Transfer,
    UpdateRequest,
)
from turnout.control.networks import networks_of
from turnout.control.outline import outline_of
from turnout.control.routes import Document, Nothing
from turnout.core.errors import BadInput
from turnout.core.networks import UNIDENTIFIED
from turnout.router.attachment import identify
from turnout.storage.keys import service_key_file
from turnout.storage.private import is_encrypted

_NEEDS_ROOT = "the gateway needs root: stop Turnout and run `sudo turnout service install`"


def setup_of(config: Config) -> Setup:
    """Reports what this daemon could switch on. It blocks."""
    from turnout.api import live_encryption

    has_rules = any(each.rules for each in (config.split_tunnel, *config.profiles.values()))
    setup = Setup(
        fresh=not (config.nodes or config.subscriptions or has_rules),
        encrypted=is_encrypted(config.path),
        gateway_problem=None if config.gateway.enabled else _gateway_problem(),
    )
    if not setup.encrypted:
        setup.encryption_problem = live_encryption.obstacle(config.path)
        if setup.encryption_problem is None:
            setup.encryption_key = "service" if service_key_file(config.path) else "keyring"
    return setup


def _gateway_problem() -> str | None:
    if not HAS_HOST:
        return unsupported("the gateway")
    if sys.platform == "darwin":
        return _NEEDS_ROOT if os.geteuid() else None
    if sys.platform != "linux":
        return "the gateway works only on Linux and macOS"
    from turnout.firewall.privileges_linux import missing_capabilities

    if missing_capabilities():
        return _NEEDS_ROOT
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "the gateway needs /dev/net/tun: run `sudo modprobe tun`"
    try:
        ctypes.CDLL("libnftables.so.1")
    except OSError:
        return "the gateway needs nftables (on Debian: `sudo apt install nftables`)"
    return None


@handles(routes.OPENAPI)
async def openapi(call: Call, _: Nothing) -> Document:
    from turnout.control.openapi import describe_api

    return Document("application/json", msgspec.json.encode(await asyncio.to_thread(describe_api)))


@handles(routes.STATUS)
async def status(call: Call, _: Nothing) -> Status:
    return await call.daemon.status()


@handles(routes.OUTLINE)
async def outline(call: Call, _: Nothing) -> Outline:
    return outline_of(call.daemon.config, call.daemon.attachment)


@handles(routes.NETWORKS)
async def networks(call: Call, _: Nothing) -> Networks:
    """With no named network the daemon follows none, so it looks now."""
    config, attachment = call.daemon.config, call.daemon.attachment
    if attachment is UNIDENTIFIED:
        attachment = await asyncio.to_thread(identify)
    return networks_of(config, attachment)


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
    return await asyncio.to_thread(setup_of, call.daemon.config)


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
