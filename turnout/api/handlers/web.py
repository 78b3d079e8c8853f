"""Signing browsers in and out, and pairing devices."""

from turnout.api.handlers import Call, handles
from turnout.control import routes
from turnout.control.messages import (
    PairedDevices,
    PairingLink,
    Revocation,
    Session,
    SignedOut,
    Ticket,
    WebLink,
)
from turnout.control.routes import Nothing


@handles(routes.WEB)
async def link(call: Call, _: Nothing) -> WebLink:
    return call.daemon.web.link(call.user())


@handles(routes.WEB_SESSION)
async def sign_in(call: Call, request: Ticket) -> Session:
    return Session(call.daemon.web.sign_in(request.ticket, call.user()))


@handles(routes.WEB_SIGN_OUT)
async def sign_out(call: Call, _: Nothing) -> SignedOut:
    return SignedOut(call.daemon.web.sign_out())


@handles(routes.WEB_PAIR)
async def pair(call: Call, _: Nothing) -> PairingLink:
    return await call.daemon.web.pairing_link(call.user())


@handles(routes.WEB_PAIRINGS)
async def pairings(call: Call, _: Nothing) -> PairedDevices:
    return await call.daemon.web.paired_devices(call.pairing.id if call.pairing else None)


@handles(routes.WEB_REVOKE)
async def revoke(call: Call, request: Revocation) -> SignedOut:
    call.daemon.web.revoke(request.id)
    return SignedOut(1)
