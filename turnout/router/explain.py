"""Says where a flow would go and why, by judging it as a real one is judged."""

import ntpath
from collections.abc import Callable, Iterator
from dataclasses import replace
from urllib.parse import urlsplit

from msgspec import structs

from turnout.config import summary
from turnout.config.groups import why_empty
from turnout.control.messages import ExplainQuery, Explanation
from turnout.core.addresses import as_address
from turnout.core.errors import BadInput
from turnout.core.facts import UNKNOWN, Fact
from turnout.core.names import normalise_name
from turnout.core.neighbour_table import neighbour_table
from turnout.core.protocols import Dialer, Refused
from turnout.core.rules import default_action
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, kind_of
from turnout.router.flow import Flow
from turnout.router.judge import Judge
from turnout.router.local import is_ours
from turnout.router.query_judge import QueryJudge
from turnout.router.snapshot import facts_of_name
from turnout.upstream.describe import describe_route

DEFAULT_PORT = 443
_SCHEME_PORTS = {"http": 80, "ws": 80, "ftp": 21, "ssh": 22}


async def explain(
    judge: Judge, query: ExplainQuery, dialers: Callable[[str], Dialer] | None
) -> Explanation:
    """Without `dialers` nothing is running, so no name is resolved and no node's health known."""
    flow, notes = _flow_of(judge, query, is_daemon=dialers is not None), []
    if flow.has_stand_in:
        if flow.stands_for is None:
            raise BadInput(f"{flow.host} is a stand-in address, and no name is known for it")
        notes.append(f"{flow.host} is a stand-in address for {flow.stands_for}.")
        by_name = structs.replace(query, target=flow.stands_for, port=flow.port)
        flow = _flow_of(judge, by_name, is_daemon=dialers is not None)
    is_fixed = judge.snapshot.config.dns.fixed_addresses(flow.host) is not None
    if judge.evaluate(flow) & Fact.ADDRESS and not (is_fixed or (query.resolve and dialers)):
        flow.facts.address = None
        why = "it was not resolved" if dialers or not query.resolve else "Turnout is not running"
        notes.append(f"Address rules could change this, but {why}. Give an address.")
    await judge.settle(flow)
    if flow.lookup_failure is not None:
        notes.append(f"The name did not resolve: {flow.lookup_failure}")
    if len(claimed := judge.claimed_family(flow)) < len(flow.addresses):
        kept, other = ("IPv6", "IPv4") if ":" in claimed[0] else ("IPv4", "IPv6")
        notes.append(
            f"A rule claims its {kept} addresses and none its {other} ones, "
            f"so the resolver answers with {kept} alone."
        )
    sets = {**judge.snapshot.classifier.sets, **judge.snapshot.dns_sets}
    if unloaded := [name for name, each in sets.items() if each is None]:
        notes += [f"{name} has not been fetched; see `turnout list show`." for name in unloaded]
    if flow.unsettled:
        missing = " and ".join(str(fact.name).lower() for fact in flow.unsettled)
        notes.append(f"With the {missing} in doubt, the most protective route wins.")
    if names := [name for name in flow.possible_names if name]:
        notes.append(f"Names seen at this address: {', '.join(names[-8:])}.")
    if judge.went_nameless(flow):
        notes.append("A name seen in DNS or in the first bytes could change this.")
    if query.app is None and _owner_matters(judge, flow):
        notes.append("Rules about apps or users could change this. Name an app.")
    notes += _unasked(judge, query, flow)
    notes += _at_other_times(judge, flow)
    notes += _unknown_app(judge, query, flow)
    if dialers is not None:
        flow = await _at_shared_address(judge, query, flow, notes)
        notes[:0] = _present_state(judge, flow)
    return _report(judge, query, flow, notes, dialers)


def _present_state(judge: Judge, flow: Flow) -> Iterator[str]:
    config = judge.snapshot.config
    if flow.overruled == "paused":
        after = summary.route(config, flow.verdict.action)
        yield f"Turnout is paused, so it goes direct, unprotected. By the rules it {after}."
    elif flow.overruled == "lockdown":
        yield "It would go direct, and the kill switch is in lockdown, which blocks that."
    if not config.gateway.enabled:
        others = "goes direct"
        if config.kill_switch != "off":
            others = "is cut off by the kill switch, unless the address is known to go direct"
        yield f"The gateway is off, so a program that does not use the proxy {others}."


def _unknown_app(judge: Judge, query: ExplainQuery, flow: Flow) -> Iterator[str]:
    keys = flow.facts.owner
    if not query.app or not isinstance(keys, frozenset) or not judge.snapshot.rule_keys:
        return
    if any(not key.startswith("user:") for key in keys):
        return
    app = printable(query.app)
    if ntpath.basename(query.app) != query.app or judge.owners.app_called(query.app):
        if _owner_matters(judge, flow):
            yield f"No rule names {app}, so this is the route of any other app."
    else:
        yield f"Turnout knows no app called '{app}', so this is the route of any other app."


async def _at_shared_address(
    judge: Judge, query: ExplainQuery, flow: Flow, notes: list[str]
) -> Flow:
    """The gateway meets an address, and other names there may have a more protective route.

    Returns the flow as the gateway would judge it, if its first bytes cannot give its name.
    """
    gateway, name = judge.snapshot.config.gateway, flow.name
    if not (gateway.enabled and flow.facts.by_name and name):
        return flow
    for address in [flow.address] if query.ip else [flow.address, *judge.contested_for(name)]:
        others = [n for n in judge.observed.names_at(address) if n != name] if address else []
        if not others:
            continue
        facts = replace(flow.facts, name=UNKNOWN, address=address, by_name=False)
        there = replace(flow, facts=facts, possible_names=(*others, name), addresses=())
        await judge.settle(there)
        if there.route == flow.route:
            continue
        shared = f"Its address {address} is shared with {', '.join(others[-4:])}"
        is_read = flow.transport == "udp" or gateway.sniffs(flow.port)
        if is_read and query.protocol in (None, "tls", "http", "quic"):
            instead = summary.route(judge.snapshot.config, there.route)
            notes.append(f"{shared}: a connection that does not show its name {instead}.")
            return flow
        notes.append(f"{shared}, and this connection shows no name: the safer route wins.")
        return there
    return flow


def _unasked(judge: Judge, query: ExplainQuery, flow: Flow) -> Iterator[str]:
    facts = replace(
        flow.facts, protocol=query.protocol or UNKNOWN, source_port=query.source_port or UNKNOWN
    )
    needs = judge.snapshot.decide(facts).needs
    if Fact.PROTOCOL in needs:
        yield "Rules about protocols could change this. Give --protocol."
    if Fact.SOURCE_PORT in needs:
        yield "Rules about source ports could change this. Give --source-port."


def _at_other_times(judge: Judge, flow: Flow) -> Iterator[str]:
    """The rules for this flow that depend on the time or the network."""
    classifier = judge.snapshot.classifier
    facts = replace(flow.facts, name=flow.name)
    for verdict in judge.snapshot.lasting.decide(facts).candidates:
        number = verdict.rule
        if number in classifier.in_force and number <= (flow.verdict.rule or number):
            state = {
                True: "holds now, but not at every time or on every network",
                False: "does not hold at this time or on this network",
                None: "may hold: the network is not identified",
            }[classifier.in_force[number]]
            yield f"Rule {number} ({verdict.text}) {state}."


def _owner_matters(judge: Judge, flow: Flow) -> bool:
    anyone = replace(flow.facts, owner=UNKNOWN)
    return flow.facts.owner is not None and Fact.OWNER in judge.snapshot.decide(anyone).needs


def _choosing_group(judge: Judge, flow: Flow) -> str | None:
    """The manual group whose choice makes the flow direct or blocked."""
    classifier, verdict = judge.snapshot.classifier, flow.verdict
    action = default_action(classifier.mode) if verdict.reason == "default" else None
    if verdict.rule is not None:
        action = classifier.rules[verdict.rule - 1].action_in(classifier.mode)
    if action not in classifier.aliases:
        return None
    return judge.snapshot.config.selected if action == TUNNEL else action


def _report(
    judge: Judge,
    query: ExplainQuery,
    flow: Flow,
    notes: list[str],
    dialers: Callable[[str], Dialer] | None,
) -> Explanation:
    config, kind, number = judge.snapshot.config, kind_of(flow.route), flow.verdict.rule
    node, group = judge.choose_member(flow), config.groups.get(flow.route)
    if group and dialers is None and group.usable_nodes:
        node = group.usable_nodes[0]
        if node == config.follow_choices(flow.route):
            notes.append(f"Group {flow.route} is set to {node}.")
        else:
            notes.append(f"Group {flow.route} picks once Turnout runs; {node} is its first member.")
    elif flow.member:
        notes.append(f"Group {flow.route} uses {node} now.")
    elif chooser := _choosing_group(judge, flow):
        notes.append(f"Group {chooser} is set to {flow.verdict.action}.")
    upstream = describe_route(node, config.nodes.get(node))
    if node in config.vias:
        upstream += f", via {config.vias[node]}"
    report = Explanation(
        target=query.target,
        action=kind,
        node=node if kind == TUNNEL != flow.route else None,
        rule=number,
        reason=flow.verdict.reason,
        name=flow.name,
        address=flow.address,
        upstream=f"none: group {node} has no member to use" if node in config.groups else upstream,
        notes=notes,
        overruled=flow.overruled,
    )
    if number is not None:
        report.rule_text = config.active.rules[number - 1].text
        report.line = config.active.lines[number - 1]
        report.entries = judge.snapshot.classifier.entries(number, flow.facts)
    if flow.name is not None:
        queries = QueryJudge(judge)
        route = judge.name_route(replace(flow.facts, name=flow.name))
        report.resolver = judge.resolver.describe(flow.name, route)
        addresses = judge.claimed_family(flow) or ([flow.address] if flow.address else [])
        if kind_of(route.route) == TUNNEL and judge.goes_direct([flow.facts], addresses):
            again = judge.resolver.describe(flow.name, replace(route, route=DIRECT))
            if again != report.resolver:
                notes.append(f"It goes direct only by its address, so it is asked again: {again}.")
        if queries.spares_look_up(replace(flow.facts, name=flow.name)) and (
            judge.resolver.may_leave_to_node(flow.name, route)
        ):
            notes.append(
                "By dns.stand_ins, this machine's programs get a stand-in address for it, "
                "and the node resolves the name."
            )
        if flow.facts.owner is not None and judge.snapshot.rule_keys:
            relayed = judge.name_route(replace(flow.facts, name=flow.name, owner=UNKNOWN))
            other = judge.resolver.describe(flow.name, relayed)
            usual = judge.name_route(replace(flow.facts, name=flow.name, owner=frozenset()))
            differs = len({other, report.resolver, judge.resolver.describe(flow.name, usual)}) > 1
            if differs and queries.awaits_flow([facts_of_name(flow.name, flow.client[0])]):
                notes.append(
                    "If the asker is unknown, as on macOS or behind dnsmasq, it gets a stand-in "
                    "address, and the name is asked when the app connects."
                )
            elif other != report.resolver:
                notes.append(f"If the asker is unknown, as behind dnsmasq or nscd: {other}.")
    if flow.route == TUNNEL:
        report.refused = "no node is selected"
    elif (end := config.follow_choices(flow.route)) in config.groups and (
        why := why_empty(config.groups[end])
    ):
        report.refused = f"group {end} is down: {why}"
    elif dialers is not None and flow.route != BLOCK:
        try:
            dialers(flow.node).check(flow.address or flow.host, flow.transport)
        except Refused as refused:
            report.refused = str(refused)
    return report


def _flow_of(judge: Judge, query: ExplainQuery, is_daemon: bool) -> Flow:
    host, port = _split_target(query.target)
    port = query.port if query.port is not None else port
    if not 0 < port < 65536:
        raise BadInput(f"port {port} is not between 1 and 65535")
    source, mac = _sender(judge, query.source) if query.source else (None, None)
    if query.source_port is not None and not 0 < query.source_port < 65536:
        raise BadInput(f"source port {query.source_port} is not between 1 and 65535")
    client = source or "127.0.0.1", query.source_port or 0
    is_udp = query.udp or query.protocol == "quic"
    flow = Flow(
        "explain", "udp" if is_udp else "tcp", client, host, port, app_protocol=query.protocol
    )
    judge.begin(flow)
    flow.facts.mac = mac
    if query.source and not (source and is_ours(source)):
        flow.facts.owner = None
    elif judge.snapshot.rule_keys:
        leads_to = query.app_paths if is_daemon else None  # it opens no file that a caller names
        app = query.app and (judge.owners.app_called(query.app) or query.app)
        flow.facts.owner = judge.owners.of_program(app or "", query.uid, leads_to).keys
    else:
        flow.facts.owner = frozenset()
    if query.ip is not None:
        if not flow.facts.by_name:
            raise BadInput("only a name takes an address, and the target is an address already")
        flow.facts.address, flow.addresses = _address(query.ip, "ip"), ()
    return flow


def _split_target(target: str) -> tuple[str, int]:
    text = target.strip()
    if address := as_address(text):
        return address, DEFAULT_PORT
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        host = url.hostname or ""
        port = url.port if url.port is not None else _SCHEME_PORTS.get(url.scheme, DEFAULT_PORT)
        return as_address(host) or normalise_name(host), port
    except ValueError as error:
        raise BadInput(f"'{printable(target)}' is not a name, address or URL: {error}") from None


def _address(text: str, option: str) -> str:
    address = as_address(text.strip())
    if address is None:
        raise BadInput(f"{option} needs an address, and '{printable(text)}' is not one")
    return address


def _sender(judge: Judge, text: str) -> tuple[str | None, str | None]:
    """The address and the MAC of a host that is given by either, or by its name."""
    if ids := judge.snapshot.config.devices.get(text.strip()):
        text = ids[0].partition("/")[0]
    if (mac := _mac(text)) is None:
        address = _address(text, "source")
        return address, neighbour_table.mac_of(address)
    known = (each.address for each in neighbour_table.current() if each.mac == mac)
    return min(known, key=lambda each: (":" in each, each), default=None), mac


def _mac(text: str) -> str | None:
    parts = text.strip().lower().replace("-", ":").split(":")
    is_mac = len(parts) == 6 and all(len(p) == 2 and not p.strip("0123456789abcdef") for p in parts)
    return ":".join(parts) if is_mac else None
