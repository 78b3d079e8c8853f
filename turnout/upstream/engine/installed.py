"""Which of the installed engines carries a node: the first that honours all its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from turnout.core.errors import Failure
from turnout.nodes.model import ChildNode, EngineNode, Node, Trojan, Vless, Withdrawn
from turnout.upstream.engine.builds import NoAnswerYet, forget_failures
from turnout.upstream.engine.child import Engine
from turnout.upstream.engine.sing_box_child import SING_BOX, sing_box_engine
from turnout.upstream.engine.xray_child import XRAY, XRAY_BINDINGS, xray_engines

ENGINES: Final = (XRAY, XRAY_BINDINGS, SING_BOX)  # in order of preference
COMMAND_WAIT: Final = 120.0  # for an engine's version; the question itself stays open for longer


def engine_for(
    node: ChildNode,
    address: str | None = None,
    *,
    wait: float = COMMAND_WAIT,
    engines: Sequence[Engine] | None = None,
) -> Engine:
    """Raises `Failure` with each engine's reason, and what to install.

    An engine that has not told its version `wait` seconds after it was asked is passed over. On
    the event loop, `wait` must be 0.
    """
    if address and isinstance(node, Vless | Trojan):  # Xray judges cleartext by the address
        node = replace(node, host=address)
    reasons = []
    for engine in engines or ENGINES:
        reason = engine.objection(node) or shortcoming_of(engine, node, wait)
        if reason is None:
            return engine
        reasons.append(reason)
    raise Failure("; ".join(dict.fromkeys(reasons)))


def shortcoming_of(engine: Engine, node: Node, wait: float) -> str | None:
    """Why the installed engine will not do for a node that it has no objection to."""
    while True:
        try:
            return engine.shortcoming(node)
        except Failure as failure:
            if not (isinstance(failure, NoAnswerYet) and failure.wait(wait)):
                return str(failure)


def lacking_engine(node: Node, engines: Sequence[Engine] | None = None) -> str | None:
    """Why nothing here can carry the node. WireGuard is not judged: it may get a link."""
    if isinstance(node, Withdrawn):
        return node.reason
    try:
        if isinstance(node, EngineNode):
            engine_for(node, engines=engines)
    except Failure as failure:
        return str(failure)
    return None


def unusable_nodes(nodes: Mapping[str, Node], search_path: str | None = None) -> dict[str, str]:
    """Why each node is unusable, for a daemon whose PATH is `search_path` or ours. May block."""
    forget_failures()
    engines = (*xray_engines(search_path), sing_box_engine(search_path)) if search_path else None
    return {name: why for name, node in nodes.items() if (why := lacking_engine(node, engines))}
