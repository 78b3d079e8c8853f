"""Signing browsers in and out."""

from turnout.api.handlers import Call, handles
from turnout.api.server import user_at
from turnout.control import routes
from turnout.control.messages import Session, SignedOut, Ticket, WebLink
from turnout.control.routes import Nothing


@handles(routes.WEB)
async def link(call: Call, _: Nothing) -> WebLink:
    return WebLink(call.daemon.web.link(user_at(call.connection)))


@handles(routes.WEB_SESSION)
async def sign_in(call: Call, request: Ticket) -> Session:
    return Session(call.daemon.web.sign_in(request.ticket, user_at(call.connection)))


@handles(routes.WEB_SIGN_OUT)
async def sign_out(call: Call, _: Nothing) -> SignedOut:
    return SignedOut(call.daemon.web.sign_out())
