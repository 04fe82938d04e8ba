"""Keeps a value and its own statistics in step.

A norm subtracts a mean from the values that it is the mean of, and divides by what is left. If the mean were of values
that are rounded in other places, a flat image would come out as those roundings times hundreds, and not as zero.
"""

from collections import Counter
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.jaxprs.atoms import is_viewable, type_of, variables
from jaxconv.fusion.jaxprs.bodies import primitives_in
from jaxconv.fusion.jaxprs.primitives import Kind, Trait, row_of, traits_in
from jaxconv.ops.primitives import KINDS


def fed_back(equations: Sequence[JaxprEqn]) -> dict[Var, int]:
    """For each value, the size of the largest pointwise result that it reaches with no pass or product between."""
    reach: dict[Var, int] = {}
    for equation in reversed(equations):
        if equation.primitive not in KINDS and equation.primitive.name != "dot_general":
            sizes = [reach.get(each, 0) for each in equation.outvars]
            if row_of(equation).kind is Kind.POINTWISE or _is_broadcast_or_call(equation):
                sizes += [type_of(each).size for each in equation.outvars if is_viewable(each)]
            reach.update({each: max([reach.get(each, 0), *sizes]) for each in variables(equation.invars)})
    return reach


def rounds(node: Node) -> bool:
    """Whether it is a 16-bit result that an epilogue and XLA could round differently."""
    if node.role is not Role.POINTWISE or node.is_free or not node.is_float or node.aval.dtype.itemsize > 2:
        return False
    assert node.equation
    return not all(Trait.EXACT in each for each in traits_in(node.equation))


def computed_once(entries: Sequence[Entry]) -> set[Node]:
    """The roundings that lead both to a statistic and to other uses. No site may compute them again."""
    uses = Counter(each.base for entry in entries if not _is_renaming(entry) for each in entry.inputs)
    found, seen = set(), set()
    todo = [(entry.inputs[0].base, False) for entry in entries if any(each.is_statistic for each in entry.outputs)]
    while todo:
        node, is_shared = todo.pop()
        is_shared |= uses[node] > 1
        if is_shared and rounds(node):
            found.add(node)
        elif node.role is Role.POINTWISE and (node, is_shared) not in seen:
            seen.add((node, is_shared))
            todo += [(each, is_shared) for each in node.sources if each.turn == node.turn]
    return found


def _is_broadcast_or_call(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "broadcast_in_dim" or bool(primitives_in(equation.params))


def _is_renaming(entry: Entry) -> bool:
    return any(each.role is Role.RENAMING for each in entry.outputs)
