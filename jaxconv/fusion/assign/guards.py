"""Keeps the readers of a 16-bit value in step, where a last bit between them could give a NaN or an Inf.

An epilogue's values are wider than their types, but a comparison or a store rounds them. So in
`where(abs(y) <= 1, sqrt(1 - y * y), 0)` the root could get a y just above 1 that the comparison took for 1. And
softplus's derivative, `exp(y - softplus(y))`, could magnify the rounding of a large `softplus(y)`. A value that has
several readers and leads to such a sensitive operation is therefore rounded where it is made, as the program rounds it.
So is one that leads to a sum of a single term, since `y - y.mean(axes)` must then be zero.
"""

from collections import Counter
from collections.abc import Sequence

from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.jaxprs.primitives import sensitive_operands


def guarded(entries: Sequence[Entry]) -> set[Node]:
    """The values that every epilogue must round."""
    leading, uses = set[Node](), Counter[Node]()
    for entry in reversed(entries):
        if not any(node.role is Role.RENAMING for node in entry.outputs):
            uses.update({each.base for each in entry.inputs})
        elif entry.outputs[0].name == "reduce_sum":
            leading.update(each.base for each in entry.inputs if each.base.is_float_cast)
        for node in (each for each in entry.outputs if each.role is Role.POINTWISE):
            leading.update(node.sources if node in leading else _sensitive_inputs(node))
    return {node for node in leading if uses[node] > 1 and node.is_float and node.aval.dtype.itemsize == 2}


def _sensitive_inputs(node: Node) -> list[Node]:
    assert node.equation
    bases = [each.base for each in node.inputs if any(each.atom is own for own in sensitive_operands(node.equation))]
    return [each for each in node.sources if each in bases]
