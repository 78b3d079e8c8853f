"""A link's `fm`: Xray's `finalmask`, the layers that reshape a connection's bytes."""

import json
import re
from typing import Any

from turnout.nodes.link_syntax import LinkError, Options, json_object

Masks = dict[str, Any]

BARE = '{"udp": []}'  # mKCP with nothing around it

# Masks that only reshape bytes. Others open raw sockets, listen, or call further servers.
_RESHAPING = re.compile(
    r"fragment|noise|salamander|sudoku|mkcp-(legacy|original|aes128gcm)"
    r"|header-(custom|dns|dtls|srtp|utp|wechat|wireguard)"
)
_REFUSED = ("xicmp", "xdns", "xmc", "realm", "udphop")


def read_masks(options: Options) -> Masks:
    return json_object(options.get("fm"), "the masks (fm)")


def checked_masks(masks: Masks, options: Options) -> str:
    """The masks as JSON. QUIC's tuning is left out and reported."""
    masks = {key: value for key, value in masks.items() if value}
    tuning = masks.pop("quicParams", {})
    if not isinstance(tuning, dict):
        raise LinkError("quicParams in the masks (fm) must be a JSON object")
    tuning.pop("keepAlivePeriod", None)  # ours are always on
    options.report(*(f"quicParams.{key}" for key, value in tuning.items() if value))
    for side, listed in masks.items():
        if side not in ("tcp", "udp") or not isinstance(listed, list):
            raise LinkError("the masks (fm) may hold only a tcp list, a udp list and quicParams")
        for mask in listed:
            plain = isinstance(mask, dict) and mask.keys() <= {"type", "settings"}
            kind = str(mask.get("type")) if plain else ""
            if not _RESHAPING.fullmatch(kind):
                which = f", not {kind}" if kind in _REFUSED else ""
                raise LinkError(
                    f"of the masks (fm), only those that reshape bytes are supported{which}"
                )
    return json.dumps(masks, sort_keys=True) if masks else ""
