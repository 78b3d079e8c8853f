"""Gives the native TCP fast path the rules, and enters its flows in the table in batches."""

import socket
from collections.abc import Callable, Sequence
from functools import partial

from turnout.core import marks, stand_ins
from turnout.core.addresses import pack, show_endpoint
from turnout.core.facts import UNKNOWN, Fact, Facts
from turnout.core.protocols import Dialer, Refused, Stream
from turnout.core.verdict import DIRECT
from turnout.fastpath.interface import Acceptor, Access, Handover, Ingress, NewFlow, Policy
from turnout.fastpath.leases import Leases
from turnout.relay.sockets import reset
from turnout.router.flow import WEB_PORTS, Flow
from turnout.router.router import Router
from turnout.router.streams import check_hello
from turnout.upstream.sockets import refusal_for

# Takes a connection over. It is given a refusal if dialling failed and the client awaits a reply.
Take = Callable[[Handover, Refused | None], None]

# The relay knows no shares, and a batch may be all one source's, so it gets only part of the room.
BATCHES_TO_FILL = 8

_NAME, _ADDRESS = int(Fact.NAME), int(Fact.ADDRESS)
_PROXY_INGRESSES: dict[int, str] = {Ingress.SOCKS: "socks", Ingress.HTTP: "http"}


def attach_fast_path(router: Router, mark: int | None = None) -> "FastPath | None":
    """Call it before the router is used. None if its relay cannot accept connections."""
    acceptor: Acceptor | None = getattr(router.relay, "acceptor", None)
    return FastPath(acceptor, router, mark) if acceptor else None


class FastPath:
    def __init__(self, acceptor: Acceptor, router: Router, mark: int | None) -> None:
        judge, table = router.judge, router.table
        self._acceptor, self._judge, self._table, self._mark = acceptor, judge, table, mark
        self._snapshot = judge.snapshot  # that which judged the flows yet to arrive
        self._router, self._is_running = router, False
        self.leases = Leases(acceptor, router)
        self._takers: dict[int, Take] = {}
        acceptor.on_new_flows, acceptor.on_handover = self._enter, self._hand_over
        table.collect_from(acceptor.catch_up)
        judge.changes.on_new_rules(self._follow_snapshot)
        judge.changes.on_stale_answers(self.leases.revoke)
        router.watch_dials(self._learn)
        judge.observed.watch_named(lambda address, named: acceptor.note_named(pack(address), named))
        self._follow_snapshot()

    def open(self, ingress: Ingress, access: Access, take: Take) -> None:
        self._takers[ingress] = take
        self._acceptor.set_access(ingress, access)

    def close(self, ingress: Ingress) -> None:
        """Connections that are not flows yet end within moments."""
        self._acceptor.set_access(ingress, Access.NOBODY)
        self._takers.pop(ingress, None)

    def listen(
        self, listener: socket.socket, ingress: Ingress, on_stalled: Callable[[OSError], None]
    ) -> bool:
        return self._acceptor.listen(listener, ingress, on_stalled)

    def stop_listening(self, listener: socket.socket) -> None:
        self._acceptor.stop_listening(listener)

    def _learn(self, flow: Flow, dialer: Dialer, hosts: Sequence[str], took: float) -> None:
        if self._is_running:
            self.leases.learn(flow, dialer, hosts, took)

    def _follow_snapshot(self) -> None:
        self._acceptor.suspend()
        self.leases.revoke()
        self._snapshot = snapshot = self._judge.snapshot
        self._is_running = snapshot.rules_alone_decide and not self._router.must_see_every_flow
        if not self._is_running:
            return
        classifier, gateway = snapshot.classifier, snapshot.config.gateway
        self._acceptor.resume(
            Policy(
                classifier.native,
                direct_rule=len(classifier.rules),  # `private` follows the user's rules
                sniffed_ports=None if gateway.strict or gateway.sniff == "all" else gateway.sniff,
                ports_for_any_name=() if snapshot.config.dns.hosts else WEB_PORTS,
                own_ports=self._router.own_ports,
                stand_ins=stand_ins.NETWORKS,
                mark=self._mark,
                redirect_mark=marks.RELAY,
                mark_mask=marks.MASK,
            )
        )

    def _enter(self, new_flows: list[NewFlow]) -> None:
        router, table = self._router, self._table
        for new_flow in new_flows:
            flow = self._flow_of(new_flow)
            flow.carrier = link = new_flow.link
            if link is not None and new_flow.node is not None:
                router.track(flow, link)
                if link.ended:
                    router.finish(flow)
                else:
                    link.done = partial(router.finish, flow)
            elif link is None or link.ended:
                table.note(flow)
            else:
                table.add(flow)
                link.done = partial(table.remove, flow)
                link.on_hello = partial(self._check_hello, flow) if new_flow.nameless else None
        self._acceptor.leave_room(table.room // BATCHES_TO_FILL)

    def _check_hello(
        self, flow: Flow, client: socket.socket, first: bytes, upstream: socket.socket
    ) -> None:
        check_hello(self._router, flow, Stream(client, first), Stream(upstream))

    def _hand_over(self, handover: Handover) -> None:
        refused, request = None, handover.request
        if handover.error and request is not None:
            refused = refusal_for(handover.error, show_endpoint(request.host, request.port))
            self._table.refuse(self._flow_of(request), refused)
        elif request is not None and request.node is not None:
            self.leases.revoke()  # so that no more flows wait for a node that fails
        take = self._takers.get(handover.ingress)
        if handover.answered and (refused or take is None):
            reset(handover.socket)
        elif take is None:
            handover.socket.close()
        else:
            take(handover, refused)

    def _flow_of(self, new_flow: NewFlow) -> Flow:
        """Numbers the flow, and leaves it as the router would have."""
        client, host, port = new_flow.client, new_flow.host, new_flow.port
        flow = self.leases.take_flow(client, host, port) if new_flow.was_expected else None
        if flow is None:
            flow = self._judged(new_flow)
            self._table.nameless += new_flow.nameless
        elif flow.name is None:
            self._table.nameless += self._judge.went_nameless(flow)
        if new_flow.node is not None and flow.route != new_flow.node:
            flow.member = new_flow.node
        self._table.count(flow, new_flow.started)
        return flow

    def _judged(self, new_flow: NewFlow) -> Flow:
        client, host, port = new_flow.client, new_flow.host, new_flow.port
        facts = Facts(new_flow.name, host, port, "tcp", client[0], UNKNOWN, UNKNOWN)
        facts.source_port, facts.protocol = client[1], UNKNOWN
        if ingress := _PROXY_INGRESSES.get(new_flow.ingress):
            flow = Flow(ingress, "tcp", client, host, port, new_flow.listener, facts=facts)
        else:
            flow = Flow("tun", "tcp", client, host, port, facts=facts)
        if new_flow.by_name:
            facts.by_name, facts.address = True, UNKNOWN
        if new_flow.was_resolved and new_flow.address:
            flow.tried, flow.addresses = _ADDRESS, (new_flow.address,)
            facts.address = new_flow.address
        flow.verdict = self._snapshot.decide(facts).safest
        flow.route = self._snapshot.route(flow.verdict, facts) if new_flow.node else DIRECT
        if not new_flow.by_name:
            facts.name, flow.tried = new_flow.name or UNKNOWN, _NAME if new_flow.sniffed else 0
        elif new_flow.node is None:
            facts.address = new_flow.address
        return flow
