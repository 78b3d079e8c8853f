"""Reads the ways out of a Clash configuration: proxies, their providers and groups."""

import re
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from turnout.config.edits import AddNode, AddSubscription
from turnout.config.model import Pick
from turnout.config.subscriptions import MAX_HEADERS, check_header
from turnout.convert.importing.fields import (
    Fields,
    items,
    joined,
    mapping,
    parse_yaml,
    shown,
    text,
    texts,
)
from turnout.convert.importing.filters import Filter, read_filter
from turnout.convert.importing.findings import Findings, Remark, check_url
from turnout.convert.importing.outbounds import Choice, Outbounds, Server, interval_of
from turnout.core.text import decode_text
from turnout.core.verdict import BLOCK, DIRECT
from turnout.nodes.clash import link_from_clash

_BUILT_IN = {"DIRECT": DIRECT, "COMPATIBLE": DIRECT, "REJECT": BLOCK, "REJECT-DROP": BLOCK}
_PICKS: dict[str, Pick] = {
    "select": "manual",
    "url-test": "fastest",
    "smart": "fastest",
    "fallback": "failover",
    "load-balance": "balance",
}
_GROUP_KEYS = (
    *("name", "type", "proxies", "use", "filter", "exclude-filter", "exclude-type"),
    *("include-all", "include-all-proxies", "include-all-providers"),
    *("url", "interval", "tolerance", "default-selected", "disable-udp", "interface-name"),
)
_PROVIDER_KEYS = (
    *("type", "url", "path", "payload", "interval", "proxy", "header", "override"),
    *("filter", "exclude-filter", "exclude-type", "dialer-proxy"),
)
_ROUTING = ("dialer-proxy", "interface-name")
_NO_SERVERS = {"direct", "reject", "dns", "pass", "compatible", ""}
_TYPE_NAMES = {"ss": "shadowsocks", "ssr": "shadowsocksr"}  # as `exclude-type` spells them
_EXAMPLE_HOST = re.compile(r"\w+://(?:(?:www\.)?example\.com|[^\x00-\x7f]+)(?:[/?]|$)")
_PLACEHOLDER = "its URL is a placeholder: put your subscription's URL there, and import again"


class _Subscribed(NamedTuple):
    place: str
    name: str
    affixes: str  # what mihomo adds to each node's name, where a group's filter sees it
    proxy: str  # the tag that it is downloaded through


class Proxies:
    def __init__(self, found: Findings, outbounds: Outbounds) -> None:
        self._found, self._outbounds = found, outbounds
        self._types: dict[str, str] = {}
        self._own: list[str] = []
        self._provided: dict[str, list[str]] = {}
        self._subscribed: dict[str, _Subscribed] = {}
        self._firsts: dict[str, str] = {}  # what each `select` starts on

    def read(self, document: Fields) -> None:
        outbounds = self._outbounds
        outbounds.actions |= _BUILT_IN
        self._own = self._read_proxies(document.get("proxies"), "proxies")
        for name, written in mapping(document.get("proxy-providers"), "proxy-providers").items():
            place = tag = f"proxy-providers.{name}"
            try:
                self._provided[name] = self._read_provider(name, mapping(written), place)
            except ValueError as error:
                self._provided[name], outbounds.lost[tag] = [tag], Remark(place, str(error))
        relays = {}
        for index, written in enumerate(items(document.get("proxy-groups"))):
            group = mapping(written, f"proxy-groups[{index}]")
            place = f"proxy-groups[{index}] ({(tag := text(group.get('name')))})"
            try:
                if group.get("type") == "relay":
                    relays[tag] = place, texts(group.get("proxies"))
                else:
                    outbounds.choices[tag] = self._choice(tag, group, place)
            except ValueError as error:
                outbounds.lost[tag] = Remark(place, str(error))
        for tag, (place, hops) in relays.items():
            self._read_relay(tag, hops, place)

    def passes(self, tag: str) -> bool:
        """Whether it leaves a flow to the later rules."""
        for _ in self._firsts:
            tag = self._firsts.get(tag, tag)
        return tag == "PASS"

    def route_downloads(self) -> None:
        """Sets each subscription's `via`, once the groups that it may name are there."""
        subscriptions = self._found.subscriptions
        for place, name, _, proxy in self._subscribed.values():
            via = self._outbounds.download_route(proxy, place)
            subscriptions[name] = structs.replace(subscriptions[name], via=via)

    def _read_proxies(self, listed: object, section: str) -> list[str]:
        outbounds, tags = self._outbounds, []
        for index, written in enumerate(items(listed)):
            proxy = mapping(written, f"{section}[{index}]")
            tags.append(tag := text(proxy.get("name")))
            place, kind = f"{section}[{index}] ({tag})", text(proxy.get("type")).lower()
            self._types[tag] = _TYPE_NAMES.get(kind, kind)
            try:
                through, interface = (text(proxy.get(key)) for key in _ROUTING)
                through = through or (interface and outbounds.interface(interface, place))
                if kind == "direct" and through:
                    outbounds.choices[tag] = Choice(place, [through], "manual")
                elif kind.upper() in _BUILT_IN:
                    outbounds.actions[tag] = _BUILT_IN[kind.upper()]
                elif kind == "dns":
                    outbounds.internal.add(tag)
                    self._found.ignore(place, "Turnout answers DNS by itself")
                else:
                    link = link_from_clash({k: v for k, v in proxy.items() if k not in _ROUTING})
                    outbounds.add_server(tag, Server(place, AddNode("", link), through))
            except ValueError as error:
                outbounds.lost[tag] = Remark(place, str(error))
        return tags

    def _read_provider(self, name: str, provider: Fields, place: str) -> list[str]:
        found, override = self._found, dict(mapping(provider.get("override"), "override"))
        wanted = read_filter(text(provider.get("filter")), text(provider.get("exclude-filter")))
        prefix, suffix = (text(override.pop(f"additional-{e}", "")) for e in ("prefix", "suffix"))
        if provider.get("dialer-proxy"):
            override["dialer-proxy"] = provider["dialer-proxy"]
        if unread := [key for key in provider if key not in _PROVIDER_KEYS]:
            found.ignore(place, f"{', '.join(unread)}: Turnout checks nodes in its own way")
        if provider.get("type") != "http":
            listed = provider.get("payload")
            if provider.get("type") == "file":
                data = found.read_beside(text(provider.get("path")))
                listed = mapping(parse_yaml(decode_text(data, "replace"))).get("proxies")
            unwanted = text(provider.get("exclude-type")).lower().split("|")
            kept = [
                {**proxy, **override, "name": prefix + text(proxy.get("name")) + suffix}
                for proxy in map(mapping, items(listed))
                if wanted.passes(text(proxy.get("name"))) and proxy.get("type") not in unwanted
            ]
            return self._read_proxies(kept, place)
        url = text(provider.get("url")).strip()
        if _is_placeholder(url):
            raise ValueError(_PLACEHOLDER)
        if any(map(override.get, _ROUTING)):
            raise ValueError("a subscription's nodes cannot be reached through another way out")
        if override:
            found.note(place, f"its nodes keep their own {', '.join(override)}")
        if prefix or suffix:
            found.note(place, "its nodes keep their own remarks, with no prefix or suffix")
        self._note_types(provider, place)
        headers = self._headers(provider, place)
        agent = headers.pop("User-Agent", None)
        entry = AddSubscription(
            "",
            url,
            every=interval_of(text(provider.get("interval"))),
            user_agent=agent,
            headers=headers,
            match=wanted.match,
            exclude=wanted.exclude,
        )
        subscription = self._outbounds.actions[place] = found.add_subscription(name, entry, url)
        proxy = text(provider.get("proxy"))
        self._subscribed[place] = _Subscribed(place, subscription, prefix + suffix, proxy)
        return [place]

    def _headers(self, provider: Fields, place: str) -> dict[str, str]:
        headers: dict[str, str] = {}
        for name, written in mapping(provider.get("header")).items():
            with self._found.aside(f"{place}: header"):
                value = joined(written)
                if name.lower() == "user-agent":
                    name, value = "User-Agent", value.split(",")[0]
                check_header(name, value)
                if len(headers) == MAX_HEADERS:
                    raise ValueError(f"a subscription sends at most {MAX_HEADERS}")
                headers.setdefault(name, value)
        return headers

    def _note_types(self, entry: Fields, place: str) -> None:
        if kinds := set(text(entry.get("exclude-type")).lower().split("|")) - _NO_SERVERS:
            kept = ", ".join(sorted(kinds))
            self._found.note(place, f"keeps a subscription's nodes of the types {kept}")

    def _choice(self, tag: str, group: Fields, place: str) -> Choice:
        found, kind = self._found, text(group.get("type"))
        if kind not in _PICKS:
            raise ValueError(f"no group is like {shown(kind)}")
        if group.get("interface-name"):
            raise ValueError("a group cannot be tied to an interface: tie its proxies")
        if kind == "smart":
            found.note(place, "uses its fastest node")
        if group.get("disable-udp"):
            found.note(place, "carries UDP too")
        for key in (key for key in group if key not in _GROUP_KEYS):
            found.ignore(f"proxy-groups: {key}", "Turnout shows and checks groups in its own way")
        wanted = read_filter(text(group.get("filter")), text(group.get("exclude-filter")))
        members = self._members(tag, group, wanted, place)
        chosen = text(group.get("default-selected"))
        if kind == "select" and members:
            self._firsts[tag] = chosen or members[0]
        if "PASS" in members:
            found.note(place, "leaves out PASS: to pass a rule by, remove it")
            members.remove("PASS")
        every, url, tolerance = (text(group.get(key)) for key in ("interval", "url", "tolerance"))
        return Choice(place, members, _PICKS[kind], chosen, every, url, tolerance, wanted)

    def _members(self, tag: str, group: Fields, wanted: Filter, place: str) -> list[str]:
        """`filter` sifts what the group gathers, and `exclude-filter` also what it lists."""
        everything = group.get("include-all")
        has_providers = everything or group.get("include-all-providers")
        gathered = sorted(self._own) if everything or group.get("include-all-proxies") else []
        for name in self._provided if has_providers else texts(group.get("use")):
            gathered += self._provided.get(name, [name])
        # Being swept up with the nodes does not make direct anybody's choice.
        gathered.sort(key=lambda each: self._outbounds.actions.get(each) in (DIRECT, BLOCK))
        unwanted = read_filter("", text(group.get("exclude-filter")))
        members = [each for each in texts(group.get("proxies")) if unwanted.passes(each)]
        for each in gathered:
            if each in self._subscribed:
                self._note_types(group, place)
                members += self._taken(tag, each, wanted)
            elif each not in self._types or wanted.passes(each):
                members.append(each)
        kinds = text(group.get("exclude-type")).lower().split("|")
        types = {"DIRECT": "direct", "REJECT": "reject"} | self._types
        internal = self._outbounds.internal
        return [each for each in members if types.get(each) not in kinds and each not in internal]

    def _taken(self, group: str, provider: str, wanted: Filter) -> list[str]:
        """A filter that goes by the provider's prefix takes all of its nodes, or none."""
        place, name, affixes, _ = self._subscribed[provider]
        if affixes and wanted.excludes(affixes):
            return []
        if affixes and wanted.wanted and wanted.wants(affixes) and not wanted.wants(""):
            whole = Choice(place, [provider], "fastest", filter=Filter((), wanted.unwanted))
            self._outbounds.choices[tag := f"{group} {name}"] = whole
            return [tag]
        return [provider]

    def _read_relay(self, tag: str, hops: list[str], place: str) -> None:
        """Each hop but the first is a copy of its node, reached through the hop before."""
        outbounds, hops = self._outbounds, [each for each in hops if each != "DIRECT"] or ["DIRECT"]
        if not all(hop in outbounds.servers for hop in hops[1:]):
            outbounds.lost[tag] = Remark(place, "only a relay's first hop can be a group")
            return
        last = hops[0]
        for hop in hops[1:]:
            copy = replace(outbounds.servers[hop], place=place, through=last)
            outbounds.servers[last := f"{tag} {hop}"] = copy
        outbounds.choices[tag] = Choice(place, [last], "manual")


def _is_placeholder(url: str) -> bool:
    """Templates say "your URL here" in many ways: in words, or with a host for examples."""
    try:
        check_url(url)
    except ValueError:
        return True
    return bool(_EXAMPLE_HOST.match(url))
