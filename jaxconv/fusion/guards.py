"""Keeps a comparison and the operation that it guards in step.

In `where(abs(y) <= 1, sqrt(1 - y * y), 0)`, the comparison takes y as its 16-bit type holds it. An epilogue's own y is
wider, and may lie just above 1 where that one does not. So a value that leads both to such a decision and to an
operation with a limited domain is rounded where it is made, as the program rounds it.
"""

from collections.abc import Sequence

from jaxconv.fusion.bodies import primitives_in
from jaxconv.fusion.graph import Entry, Node, Role
from jaxconv.fusion.pointwise import DECISIONS, LIMITED


def guarded(entries: Sequence[Entry]) -> set[Node]:
    """The 16-bit values that every epilogue must round."""
    decided, limited = set[Node](), set[Node]()
    for node in (node for entry in reversed(entries) for node in entry.outputs if node.role is Role.POINTWISE):
        assert node.equation
        names, sources = primitives_in(node.equation.params) or {node.name}, node.sources
        if node in decided or not DECISIONS.isdisjoint(names):
            decided.update(sources)
        if node in limited or _is_limited(node) or (node.name not in LIMITED and not LIMITED.isdisjoint(names)):
            limited.update(sources)
    return {node for node in decided & limited if node.is_float and node.aval.dtype.itemsize == 2}


def _is_limited(node: Node) -> bool:
    assert node.equation
    if node.name == "div":
        return node.inputs[1].base in node.sources
    return node.name in LIMITED and node.equation.params.get("y", -1) < 0
