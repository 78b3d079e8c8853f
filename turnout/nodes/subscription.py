"""What a provider serves at a subscription's URL, and the names that its nodes get."""

import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Final, TypeVar
from urllib.parse import unquote

import msgspec

from turnout.core.text import decode_text
from turnout.nodes.interface import Interface
from turnout.nodes.link_proxies import is_proxy_url
from turnout.nodes.link_syntax import LinkError, decode_base64, refuse_split_password, split_link
from turnout.nodes.links import parse_link
from turnout.nodes.model import Node
from turnout.nodes.notices import Origin, fit_to_show, is_about_account, is_notice, leads_nowhere

MAX_BYTES: Final = 4 << 20
MAX_ENTRIES: Final = 5000
MAX_NODES: Final = 500
MAX_SLUG_LENGTH: Final = 28
MAX_REMARK_LENGTH: Final = 200
MAX_REASONS_SHOWN: Final = 5

_CLASH = re.compile(r"""^[ \t]*["']?(proxies|Proxy|proxy-providers)["']?[ \t]*:""", re.MULTILINE)
_NOTE = re.compile(r"#|//|;|(REMARKS|STATUS)=")
_STATUS = re.compile(r"^STATUS=(.*)", re.MULTILINE)
_HEADER = re.compile(r"^(?:#|//) ?([\w-]{1,40}):(.*)", re.MULTILINE)
_NO_SERVER = ("direct", "block", "dns", "selector", "urltest", "freedom", "blackhole", "loopback")
_FLAG_A, _FLAG_Z = 0x1F1E6, 0x1F1FF  # a flag is two of these letters

Key = TypeVar("Key")
ReadYaml = Callable[[str], Any]  # gives plain text, lists and dicts, or raises ValueError


class _JsonConfig(msgspec.Struct):
    outbounds: list[dict[str, Any]] | None = None
    endpoints: list[dict[str, Any]] | None = None
    remarks: str | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    remark: str
    node: Node
    link: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Contents:
    entries: list[Entry]
    skipped: str  # how many were left out and why; empty if none
    notices: tuple[str, ...] = ()
    headers: dict[str, str] = field(default_factory=dict)  # from lines such as `#announce: ...`

    def require_nodes(self) -> None:
        """Raises a ValueError if the provider sent nothing but notices."""
        if not self.entries:
            said = " / ".join(self.notices) or "(no text)"
            skipped = f"; {self.skipped}" if self.skipped else ""
            raise ValueError(f"it has no node, only the provider's notice: {said}{skipped}")


def read_subscription(
    data: bytes,
    read_yaml: ReadYaml,
    origin: Origin = "public",
    is_excluded: Callable[[str], object] = lambda _remark: False,
) -> Contents:
    """Gives entries or notices, or raises a ValueError that says what came instead.

    Excluded entries are given too, but do not count towards the limit.
    """
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    text, comments = _unwrap(data)
    entries: dict[tuple[str, Node], Entry] = {}
    places: dict[str, list[str]] = defaultdict(list)
    notices, counted = _STATUS.findall(text), 0
    for number, (place, read) in enumerate(_candidates(text, read_yaml)):
        if number == MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES} entries")
        remark = link = ""
        try:
            if counted == MAX_NODES:
                raise LinkError(f"past the limit of {MAX_NODES} nodes")
            remark, link = read()
            if "\ufffd" in link:
                raise LinkError("not UTF-8 text")
            entry = Entry(remark[:MAX_REMARK_LENGTH], parse_link(link), link)
            if isinstance(entry.node, Interface):  # it could name the uplink
                raise LinkError("a link of this machine, which only your own file may name")
        except LinkError as error:
            if remark and leads_nowhere(link):
                notices.append(remark)
            else:
                places[str(error)].append(place)
        else:
            if entries.setdefault((entry.remark, entry.node), entry) is entry:
                counted += not is_excluded(entry.remark)
    nodes, messages = split_notices(dict(enumerate(entries.values())), origin)
    if not (entries or notices):
        raise ValueError(f"it has no usable node: {_tally(places)}" if places else "it is empty")
    return Contents(
        list(nodes.values()),
        _tally(places) if places else "",
        fit_to_show([*notices, *messages]),
        {name.lower(): value for name, value in _HEADER.findall(f"{comments}\n{text}")},
    )


def split_notices(entries: dict[Key, Entry], origin: Origin) -> tuple[dict[Key, Entry], list[str]]:
    """The entries that are nodes, and the remarks of the others."""
    plain = {
        each.node
        for each in entries.values()
        if not (is_about_account(each.remark) or is_notice(each.remark, each.node, origin))
    }
    nodes, notices = {}, []
    for key, entry in entries.items():
        is_copy = entry.node in plain and is_about_account(entry.remark)
        if is_copy or is_notice(entry.remark, entry.node, origin):
            notices.append(entry.remark)
        else:
            nodes[key] = entry
    return nodes, notices


def name_entries(entries: Sequence[Entry], before: dict[str, Entry]) -> dict[str, Entry]:
    """By slug, in the provider's order. An entry that is recognised keeps the slug it had."""
    slugs: dict[int, str] = {}
    likenesses: list[tuple[Callable[[Entry], Hashable], bool]] = [
        (lambda entry: (entry.remark, entry.node), False),
        (lambda entry: entry.node, False),
        (lambda entry: (entry.remark, entry.node.describe()), False),
        (lambda entry: entry.remark or entry, True),
    ]
    for likeness, must_be_alone in likenesses:
        taken = set(slugs.values())
        free: dict[Hashable, deque[str]] = defaultdict(deque)
        for slug, old in before.items():
            if slug not in taken:
                free[likeness(old)].append(slug)
        for at, entry in enumerate(entries):
            alike = free[likeness(entry)]
            if at not in slugs and alike and not (must_be_alone and len(alike) > 1):
                slugs[at] = alike.popleft()
    # A name that has just been lost is not given to a stranger, which rules would then use.
    taken = set(before)
    for at, entry in enumerate(entries):
        if at not in slugs:
            stem = _slug(entry.remark) or _slug(entry.node.describe())
            numbered = (stem if n == 1 else f"{stem}-{n}" for n in count(1))
            slugs[at] = next(slug for slug in numbered if slug not in taken)
            taken.add(slugs[at])
    return {slugs[at]: entry for at, entry in enumerate(entries)}


def is_subscription_url(text: str) -> bool:
    is_url = text.strip().lower().startswith(("http://", "https://"))
    return is_url and not is_proxy_url(text)


def _unwrap(data: bytes) -> tuple[str, str]:
    """The text, and the comments that stood outside its base64."""
    text = decode_text(data, "replace").strip()
    lines = [line for line in text.splitlines() if not line.startswith("#")]
    # Base64 may be wrapped over many lines, or be a run of padded pieces.
    pieces = [decode_base64(piece) for piece in re.split("=+", "".join(lines))]
    if lines and None not in pieces:
        inner = decode_text(b"\n".join(filter(None, pieces)), "replace").strip()
        if "://" in inner or _CLASH.search(inner) or inner.startswith(("{", "[", "<")):
            return inner, "\n".join(line for line in text.splitlines() if line.startswith("#"))
    return text, ""


def _candidates(
    text: str, read_yaml: ReadYaml
) -> Iterator[tuple[str, Callable[[], tuple[str, str]]]]:
    """Each entry's place, and what reads its remark and link."""
    if text.startswith("<"):
        raise ValueError("it is an HTML page, not a subscription: check the URL and the account")
    is_json = bool(re.match(r'\{\s*["}]|\[\s*[\[{"\]]', text))
    if is_json and not re.search(r'"proxies"\s*:', text):
        if not re.search(r'"(outbounds|endpoints)"\s*:', text):
            raise ValueError("it is JSON, not a subscription: check the URL and the account")
        yield from _outbounds(text)
        return
    if is_json or _CLASH.search(text):
        document = read_yaml(text)
        top = document if isinstance(document, dict) else {}
        proxies = top.get("proxies") or top.get("Proxy")
        if not isinstance(proxies, list):
            raise ValueError("it is a Clash config that lists no proxies")
        for number, proxy in enumerate(proxies, 1):
            yield f"proxy {number}", partial(_from_clash, proxy)
        return
    for number, line in enumerate(map(str.strip, re.split("\r\n?|\n", text)), 1):
        if line and not _NOTE.match(line):
            yield f"line {number}", partial(_from_line, line)


def _outbounds(text: str) -> Iterator[tuple[str, Callable[[], tuple[str, str]]]]:
    """Of a sing-box or Xray config, or of a list of Xray configs that each hold a node."""
    try:
        document = msgspec.json.decode(text, type=_JsonConfig | list[_JsonConfig])
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("it is not a valid sing-box or Xray config") from None
    numbers = count(1)
    for config in document if isinstance(document, list) else [document]:
        for outbound in (config.outbounds or []) + (config.endpoints or []):
            place = f"outbound {next(numbers)}"
            if outbound.get("type", outbound.get("protocol")) not in _NO_SERVER:
                yield place, partial(_from_outbound, outbound, config.remarks)


def _from_outbound(outbound: dict[str, Any], remark: str | None) -> tuple[str, str]:
    from turnout.nodes.sing_box import link_from_sing_box
    from turnout.nodes.xray import link_from_xray

    link = (
        link_from_xray(outbound)
        if "protocol" in outbound and "type" not in outbound
        else link_from_sing_box(outbound)
    )
    return remark or str(outbound.get("tag") or ""), link


def _from_clash(proxy: Any) -> tuple[str, str]:
    from turnout.nodes.clash import link_from_clash

    link, name = link_from_clash(proxy), proxy.get("name")
    return name if isinstance(name, str) else "", link


def _from_line(line: str) -> tuple[str, str]:
    if is_subscription_url(line):
        raise LinkError("a web address, not a share link")
    refuse_split_password(line)
    link, _, remark = line.partition("#")
    if remark:
        return unquote(remark).strip(), link
    body, options = split_link(link.partition("://")[2])
    try:
        written = msgspec.json.decode(decode_base64(body) or b"", type=dict).get("ps")
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        written = options.get("remarks", "remark")
    return str(written or "").strip(), link


def _slug(remark: str) -> str:
    """Lower-case letters and digits of any script, with hyphens. Flags stand in for no words."""
    flags = "".join(
        chr(ord(c) - _FLAG_A + ord("a")) for c in remark if _FLAG_A <= ord(c) <= _FLAG_Z
    )
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", remark).lower())
    if flags and all(word.isdigit() for word in words):
        words.insert(0, flags)
    return "-".join(words)[:MAX_SLUG_LENGTH].rstrip("-")


def _tally(places: dict[str, list[str]]) -> str:
    counts = Counter({reason: len(found) for reason, found in places.items()})
    shown = [f"{_some(places[why])}: {why}" for why, _ in counts.most_common(MAX_REASONS_SHOWN)]
    more = "; and others" if len(counts) > len(shown) else ""
    total = counts.total()
    return f"skipped {total} {'entry' if total == 1 else 'entries'} ({'; '.join(shown)}{more})"


def _some(places: Iterable[str]) -> str:
    first, *others = places
    return f"{first} and {len(others)} more" if others else first
