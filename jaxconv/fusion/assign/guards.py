"""Keeps the readers of a 16-bit value in step, where a last bit between them could give a NaN or an Inf.

An epilogue's values are wider than their types, but a comparison or a store rounds them. So in
`where(abs(y) <= 1, sqrt(1 - y * y), 0)` the root could get a y just above 1 that the comparison took for 1. And
softplus's derivative, `exp(y - softplus(y))`, could magnify the rounding of a large `softplus(y)`. A value that has
several readers and leads to such a sensitive operation is therefore rounded where it is made, as the program rounds it.
So is one that leads to a sum of a single term, since `y - y.mean(axes)` must then be zero.

A statistic over channels keeps all its roundings. `(y * y).mean(-1) - m * m` is zero on a flat pixel only if both
squares are rounded or neither is, and its root is NaN if it falls below that.
"""

from collections import Counter
from collections.abc import Sequence

from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.jaxprs.primitives import sensitive_operands


def guarded(entries: Sequence[Entry]) -> set[Node]:
    """The values that every epilogue must round."""
    leading, uses, of_statistics = set[Node](), Counter[Node](), set[Node]()
    for entry in reversed(entries):
        if not any(node.role is Role.RENAMING for node in entry.outputs):
            uses.update({each.base for each in entry.inputs})
        elif entry.outputs[0].name == "reduce_sum":
            leading.update(each.base for each in entry.inputs if each.base.is_float_cast)
        for node in (each for each in entry.outputs if each.pixels or each in of_statistics):
            of_statistics.add(node)
            if node.is_channel_sum or (node.role is Role.POINTWISE and not node.pixels):
                large = [node.inputs[0].base] if node.is_channel_sum else node.sources
                of_statistics.update(each for each in large if each.turn == node.turn)
        for node in (each for each in entry.outputs if each.role is Role.POINTWISE):
            leading.update(node.sources if node in leading else _sensitive_inputs(node))
    found = {node for node in leading if uses[node] > 1} | of_statistics
    return {node for node in found if node.is_float and node.aval.dtype.itemsize == 2}


def _sensitive_inputs(node: Node) -> list[Node]:
    assert node.equation
    bases = [each.base for each in node.inputs if any(each.atom is own for own in sensitive_operands(node.equation))]
    return [each for each in node.sources if each in bases]
