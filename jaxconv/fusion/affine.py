"""Writes a value as `base + shift * slope`, where only the shift, a broadcast, waits for the last turn.

The gradient of a gate that averages its input is such a shift. The sums after it can then be taken of the base and of
the slope, by the pass that came before the gate.
"""

from operator import attrgetter
from typing import NamedTuple

from jax import lax
from jax.extend.core import Literal, Var

from jaxconv.fusion.graph import Graph, Node, Role, framed_inputs
from jaxconv.fusion.views import View

_SUMS = ("add", "add_any")


class Parts(NamedTuple):
    base: Node
    slope: Node
    shift: Node
    shift_frame: View


class Affine:
    """Adds the equations of the parts to the graph. They have the frame of the value."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[tuple[Node, View], Parts | None] = {}

    def parts(self, node: Node, frame: View) -> Parts | None:
        if (node, frame) not in self._known:
            self._known[node, frame] = None if node.is_owned or node.is_free else self._found(node, frame)
        return self._known[node, frame]

    def _found(self, node: Node, frame: View) -> Parts | None:
        inputs = framed_inputs(node, frame)
        late = {index: each for index, each in enumerate(inputs) if each[0].turn == node.turn}
        early = [each for index, (each, _) in enumerate(inputs) if index not in late]
        if node.name in _SUMS and len(early) == 1 and early[0].is_owned and early[0].size == node.size:
            ((shift, shift_frame),) = late.values()
            if shift.is_free or shift.size < node.size:  # The power makes ones that the same pass owns.
                ones = self._like(node, early, primitive=lax.integer_pow_p, params={"y": 0})
                return Parts(early[0], ones, shift, shift_frame)
        if not late or not _is_linear(node, [*late]) or any(each.size != node.size for each, _ in late.values()):
            return None
        found = {index: parts for index, each in late.items() if (parts := self.parts(*each))}
        if len(found) < len(late) or len({(each.shift, each.shift_frame.factors) for each in found.values()}) > 1:
            return None
        first = next(iter(found.values()))
        base, slope = (
            self._like(node, [part(found[index]) if index in found else each for index, each in enumerate(node.inputs)])
            for part in (attrgetter("base"), attrgetter("slope"))
        )
        return first._replace(base=base, slope=first.slope if node.name in _SUMS and early else slope)

    def _like(self, node: Node, inputs: list[Node], **changes: object) -> Node:
        assert node.equation
        equation = node.equation.replace(invars=[each.atom for each in inputs], outvars=[Var(node.aval)], **changes)  # type: ignore[arg-type]
        return self._graph.add(equation)[0]


def _is_linear(node: Node, late: list[int]) -> bool:
    """In those of its inputs, but for a sum's further term."""
    if node.name == "select_n":
        return 0 not in late and all(_is_zero(node.inputs[index]) for index in (1, 2) if index not in late)
    is_product = len(late) == 1 and (node.name == "mul" or (node.name, late) == ("div", [0]))
    return is_product or node.role is Role.RENAMING or node.name in (*_SUMS, "neg") or node.is_float_cast


def _is_zero(node: Node) -> bool:
    while node.is_free and node.inputs and (node.role is not Role.POINTWISE or node.name == "pvary"):
        node = node.inputs[0]
    return isinstance(node.atom, Literal) and node.size == 1 and node.atom.val == 0
