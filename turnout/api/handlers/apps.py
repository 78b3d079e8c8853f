"""Installed applications, their routes, and the history behind suggestions."""

import asyncio

from turnout.api.handlers import Call, handles
from turnout.config.errors import StaleRevision
from turnout.control import routes
from turnout.control.messages import Applied, AppQuery, AppRoutes, Apps, Favourite, Suggested
from turnout.control.outline import outline_of
from turnout.control.routes import Document, Nothing
from turnout.core.errors import BadInput, Failure
from turnout.core.usage import Usage

MAX_ATTEMPTS = 3


@handles(routes.APPS)
async def apps(call: Call, _: Nothing) -> Apps:
    return await _listed(call, refresh=False)


@handles(routes.REFRESH_APPS)
async def refresh_apps(call: Call, _: Nothing) -> Apps:
    return await _listed(call, refresh=True)


async def _listed(call: Call, refresh: bool) -> Apps:
    from turnout.apps.choices import apps_of

    service, user = call.daemon.apps, _user_of(call)
    listing = await service.with_icons(user, await service.listing(refresh))
    warnings = list(service.warnings)
    try:
        favourites = await service.favourites()
    except Failure as error:
        favourites = []
        warnings.append(f"no favourites are shown: {error}")
    return await asyncio.to_thread(apps_of, call.daemon.config, listing, favourites, warnings)


def _user_of(call: Call) -> int | None:
    call.daemon.apps.include(user := call.user())
    return user


@handles(routes.APP_ICON)
async def app_icon(call: Call, query: AppQuery) -> Document:
    if (icon := await call.daemon.apps.icon(_user_of(call), query.id)) is None:
        raise BadInput(f"{query.id!r} has no icon that can be shown")
    return Document(*icon)


@handles(routes.ROUTE_APPS)
async def route_apps(call: Call, wanted: AppRoutes) -> Applied:
    from turnout.apps.choices import edits_for

    daemon = call.daemon
    _user_of(call)
    listing = await daemon.apps.choosable()

    async def attempt() -> Applied:
        return await daemon.edit(await asyncio.to_thread(edits_for, daemon.config, listing, wanted))

    # With no revision the caller takes the file as it is, as with any other edit.
    for _ in range(MAX_ATTEMPTS - 1 if wanted.revision is None else 0):
        try:
            return await attempt()
        except StaleRevision:
            await daemon.reload()
    return await attempt()


@handles(routes.FAVOURITE)
async def favourite(call: Call, request: Favourite) -> Nothing:
    await call.daemon.apps.mark(request.id, request.favourite)
    return Nothing()


@handles(routes.SUGGESTIONS)
async def suggestions(call: Call, _: Nothing) -> list[Suggested]:
    from turnout.apps.suggestions import suggest

    daemon = call.daemon
    _user_of(call)
    listing, outline = await daemon.apps.listing(), outline_of(daemon.config)
    counts = await daemon.history.read() if outline.history else Usage()
    found = await asyncio.to_thread(suggest, listing, counts, outline.profiles, outline.active)
    return [
        Suggested(rule=each.rule, action=str(each.edit.via), why=each.why, app_id=each.app_id)
        for each in found
    ]


@handles(routes.USAGE)
async def usage(call: Call, _: Nothing) -> Usage:
    return await call.daemon.history.read()


@handles(routes.WIPE_USAGE)
async def wipe_usage(call: Call, _: Nothing) -> Usage:
    await call.daemon.history.wipe()
    await call.daemon.usage.wipe()
    return Usage()
