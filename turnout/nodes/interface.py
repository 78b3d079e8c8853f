"""`interface:NAME`: a network link that another program keeps up."""

import re
from dataclasses import dataclass
from typing import ClassVar, Final
from urllib.parse import parse_qsl

from turnout.core.addresses import as_address
from turnout.nodes.link_syntax import LinkError

PREFIX: Final = "interface:"
LINUX_ONLY: Final = "interface: nodes work only on Linux"

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,14}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Interface:
    label: ClassVar[str] = "interface"
    # It has no server that Turnout dials.
    host: ClassVar[str] = ""
    port: ClassVar[int] = 0

    link: str
    dns_servers: tuple[str, ...] = ()

    def describe(self) -> str:
        return f"interface {self.link}"


def is_link(text: str) -> bool:
    """Whether what was given for a node is a link of any kind, and not a file's path."""
    return "://" in text or text.strip().lower().startswith(PREFIX)


def parse_interface(text: str) -> Interface:
    """Reads `interface:NAME`, with an optional `?dns=ADDRESS,ADDRESS` and `#remark`."""
    link, _, query = text[len(PREFIX) :].removeprefix("//").partition("#")[0].partition("?")
    if not _NAME.fullmatch(link):
        raise LinkError(
            "interface: needs a link's name of 1 to 15 letters, digits, dots, hyphens or"
            " underscores, as in interface:tun0"
        )
    if link == "lo" or link.startswith("turnout"):
        raise LinkError(f"{link} is loopback or Turnout's own link, and leads nowhere")
    servers = []
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key != "dns":
            raise LinkError("interface: takes only dns, as in interface:tun0?dns=10.8.0.1")
        for each in value.split(","):
            if (address := as_address(each.strip())) is None:
                raise LinkError("dns must list addresses, with commas between them")
            servers.append(address)
    return Interface(link=link, dns_servers=tuple(servers))


def format_interface(node: Interface) -> str:
    return PREFIX + node.link + (f"?dns={','.join(node.dns_servers)}" if node.dns_servers else "")
