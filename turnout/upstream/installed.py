"""Which of the installed engines carries a node."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Final

from turnout.core.errors import Failure
from turnout.nodes.model import ChildNode, EngineNode, Node, Trojan, Vless
from turnout.upstream.engine_child import Engine
from turnout.upstream.sing_box_child import SING_BOX, forget_failures
from turnout.upstream.xray_child import XRAY

ENGINES: Final = (XRAY, SING_BOX)  # in order of preference


def engine_for(node: ChildNode, address: str | None = None) -> Engine:
    """Raises `Failure` with each engine's reason, and what to install."""
    if address and isinstance(node, Vless | Trojan):  # Xray judges cleartext by the address
        node = replace(node, host=address)
    reasons = []
    for engine in ENGINES:
        reason = engine.objection(node) or engine.shortcoming(node)
        if reason is None:
            return engine
        reasons.append(reason)
    raise Failure("; ".join(reasons))


def lacking_engine(node: Node) -> str | None:
    """Why nothing here can carry the node. WireGuard is not judged: it may get a link."""
    try:
        if isinstance(node, EngineNode):
            engine_for(node)
    except Failure as failure:
        return str(failure)
    return None


def unusable_nodes(nodes: Mapping[str, Node]) -> dict[str, str]:
    """May block, since it asks again an engine that failed to answer."""
    forget_failures()
    return {name: why for name, node in nodes.items() if (why := lacking_engine(node))}
