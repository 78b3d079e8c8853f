"""Says what carries a route, with no daemon and no I/O."""

from turnout.core.verdict import BLOCK, DIRECT, TUNNEL
from turnout.engines import xray
from turnout.nodes.model import EngineNode, Node


def describe_route(route: str, node: Node | None) -> str:
    if node is not None:
        engine = ""
        if isinstance(node, EngineNode):
            engine = " through sing-box" if xray.objection(node) else " through Xray"
        return f"{route}: {node.describe()}{engine}"
    if route == DIRECT:
        return "direct"
    if route == BLOCK:
        return "none: blocked"
    if route == TUNNEL:
        return "none: no node is selected, so it is refused"
    return f"none: there is no node named {route}, so it is refused"
