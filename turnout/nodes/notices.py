"""Tells a provider's messages from its nodes.

A subscription has no place for text, so panels send it as the remark of an entry. Remnawave and
3x-ui give that entry an address that leads nowhere. Xboard gives it a copy of a real node.
"""

import re
from collections.abc import Iterable
from typing import Final, Literal

from turnout.core.text import printable
from turnout.nodes.model import HttpProxy, Node, SocksProxy, endpoint_of

MAX_NOTICES: Final = 10
MAX_NOTICE_LENGTH: Final = 300

Origin = Literal["file", "private", "public"]  # the latter two: where the provider's server is

_LABELLED = re.compile(
    r"(?:\[\w+\])?\W*(?:过滤掉\d+条线路"
    r"|(?:剩余流量|已用流量|距离下次重置剩余|下次重置|套餐到期|到期时间|过期时间|官网|官方网站|最新网址)"
    r"\s*[:\uff1a]"
    r"|(?:(?:remaining |used )?(?:traffic|data)(?: left| used| reset)?|remaining|days left"
    r"|expir(?:e|es|y|ation)(?: date| time| at| on)?)\s*[:\uff1a]\s*(?:\d|never|unlimited|∞))",
    re.IGNORECASE,
)
_ABOUT_ACCOUNT = re.compile(
    r"\d ?[KMGT]i?B\b|\d ?days?\b|expir|renew|subscription|[📊⏳]|到期|过期|剩余|续费|官网|подписк",
    re.IGNORECASE,
)
_HAS_RUN_OUT = re.compile(
    r"(?:subscription|account|plan) (?:has |is )?(?:expired|ended|disabled)|please renew"
    r"|(?:订阅|套餐|账[号户])已(?:过期|到期)|请续费|подписка (?:истекла|закончилась)",
    re.IGNORECASE,
)
_NOWHERE = re.compile(r"(?:@|://)(?:0\.0\.0\.0:|\[::\]:|(?:127\.0\.0\.1|localhost):[01](?!\d))")
_PLACEHOLDERS: Final = ("1.1.1.1", "8.8.8.8")  # public resolvers, which are nobody's node
_USUAL_SOCKS_PORT: Final = 1080


def is_notice(remark: str, node: Node, origin: Origin) -> bool:
    if _LABELLED.match(remark) or _HAS_RUN_OUT.search(remark):
        return True
    if (endpoint := endpoint_of(node)) is None:
        return False
    host, port = endpoint
    if host in ("0.0.0.0", "::"):
        return True
    if host not in ("::1", "localhost") and not re.fullmatch(r"127[.\d]+", host):
        has_no_id = not getattr(node, "uuid", "x").strip("0-")
        signs = (port == 1, has_no_id, host in _PLACEHOLDERS, is_about_account(remark))
        return sum(signs) > 1
    if origin == "file":  # its loopback servers are the user's own, unless it was a download
        return is_about_account(remark) and port in (1, _USUAL_SOCKS_PORT)
    if is_about_account(remark) or port == 1:
        return True
    if isinstance(node, SocksProxy | HttpProxy):  # it may be another program on this machine
        return port == _USUAL_SOCKS_PORT
    return origin == "public"


def is_about_account(remark: str) -> bool:
    """A hint only: some panels add the quota to the remark of every real node."""
    return bool(_ABOUT_ACCOUNT.search(remark))


def leads_nowhere(link: str) -> bool:
    """For a link that is too poor to be parsed."""
    return bool(_NOWHERE.search(link))


def fit_to_show(notices: Iterable[str]) -> tuple[str, ...]:
    lines = (printable(" ".join(notice.split())[:MAX_NOTICE_LENGTH]) for notice in notices)
    return tuple(dict.fromkeys(filter(None, lines)))[:MAX_NOTICES]
