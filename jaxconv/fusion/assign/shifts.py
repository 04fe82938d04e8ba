"""Writes a value as `base + shift * slope`, where only the shift, a broadcast, waits for the last turn.

The gradient of a gate that averages its input is such a shift. The sums after it can then be taken of the base and of
the slope, by the pass that came before the gate.

The two parts may cancel, so they are computed in float32 or wider, and only a shift that has the error of a
sum is taken apart. A selection ends the search: where it drops a shift that is NaN, a slope of zero would not.
"""

from operator import attrgetter
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Var

from jaxconv.fusion.assign.graph import Graph, Node, Role, framed_inputs
from jaxconv.fusion.indexing.views import View
from jaxconv.ops.widths import wide

_SUMS = ("add", "add_any")
_ARITHMETIC = (*_SUMS, "sub", "neg", "mul", "div", "psum", "psum_invariant", "pvary", "stop_gradient")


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
        self._wide: dict[Node, Node] = {}

    def parts(self, node: Node, frame: View) -> Parts | None:
        if (node, frame) not in self._known:
            self._known[node, frame] = None if node.is_owned or node.is_free else self._found(node, frame)
        return self._known[node, frame]

    def has_sums_error(self, node: Node) -> bool:
        """Whether all of its own turn that it follows from are sums, with only arithmetic after them.

        It then has the error of a rounding already. One that was picked, as a minimum is, may be subtracted exactly.
        """
        todo, seen = [node], {node}
        for each in todo:
            is_sum = each.role is Role.PASS or (each.role is Role.OTHER and each.name in ("reduce_sum", "dot_general"))
            if not (each.is_total or is_sum):
                is_copy = each.role in (Role.RENAMING, Role.BROADCAST) or each.is_float_cast
                if not (is_copy or each.name in _ARITHMETIC):
                    return False
                todo += (late := {own for own in each.inputs if own.turn == node.turn} - seen)
                seen |= late
        return True

    def _found(self, node: Node, frame: View) -> Parts | None:
        inputs = framed_inputs(node, frame)
        late = {index: each for index, each in enumerate(inputs) if each[0].turn == node.turn}
        early = [each for index, (each, _) in enumerate(inputs) if index not in late]
        if node.name in _SUMS and len(early) == 1 and early[0].is_owned and early[0].size == node.size:
            ((shift, shift_frame),) = late.values()
            if (shift.is_free or shift.size < node.size) and self.has_sums_error(shift):
                # The power makes ones that the same pass owns.
                ones = self._like(node, early, primitive=lax.integer_pow_p, params={"y": 0})
                return Parts(self._widened(early[0], node), ones, shift, shift_frame)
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

    def _like(self, node: Node, inputs: list[Node], **changes: Any) -> Node:
        """The node's operation on these inputs, in the wide type."""
        if node.is_float_cast:
            return self._widened(inputs[0], node)
        return self._added(node, [self._widened(each, node) for each in inputs], node, changes)

    def _widened(self, node: Node, place: Node) -> Node:
        if node.aval.dtype == (dtype := wide(node.aval.dtype)):
            return node
        if node not in self._wide:
            params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
            self._wide[node] = self._added(
                place, [node], node, {"primitive": lax.convert_element_type_p, "params": params}
            )
        return self._wide[node]

    def _added(self, place: Node, inputs: list[Node], like: Node, changes: dict[str, Any]) -> Node:
        assert place.equation
        result = Var(like.aval.update(dtype=wide(like.aval.dtype), weak_type=False))
        equation = place.equation.replace(invars=[each.atom for each in inputs], outvars=[result], **changes)
        return self._graph.add(equation)[0]


def _is_linear(node: Node, late: list[int]) -> bool:
    """In those of its inputs, but for a sum's further term."""
    is_product = len(late) == 1 and (node.name == "mul" or (node.name, late) == ("div", [0]))
    is_cast = node.keeps_range and wide(node.aval.dtype) == wide(node.inputs[0].aval.dtype)
    return is_product or is_cast or node.role is Role.RENAMING or node.name in (*_SUMS, "neg")
