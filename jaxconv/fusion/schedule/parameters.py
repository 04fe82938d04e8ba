"""Lets a brief call do the arithmetic on its own parameters, such as folding those of a norm. That saves a launch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from jaxconv.costs import Costs, Decision
from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.jaxprs.primitives import Trait, has_trait
from jaxconv.plan import UnservedError

_MOST_OPERATIONS = 12  # Each may need an operand.
_INSTRUCTIONS = 12  # For each operation and value, since a pass's epilogue has few warps to hide them.


def folded(entries: Sequence[Entry], uses: Mapping[Node, Sequence[Entry | None]], costs: Costs) -> set[Node]:
    """Pointwise values that follow from the program's operands alone, and that the work of only one turn reads.

    None has float64 in it, as a record computes in the type of its own sums.
    """
    ready: dict[Node, None] = {}
    for node in (each.outputs[0] for each in entries if each.turn == 0 and len(each.outputs) == 1):
        is_computed = node.role in (Role.POINTWISE, Role.RENAMING, Role.BROADCAST) and not (
            node.frame or node.ends_chain
        )
        if is_computed and not node.is_double and all(each in ready or not each.equation for each in node.inputs):
            ready[node] = None
    ends, by_turn = dict[Node, Node](), defaultdict[int, list[Node]](list)  # An end is a reader that has a frame.
    for node in reversed(ready):
        readers = [each.outputs[0] if each and each.outputs else None for each in uses[node]]
        found = [each and (each if each.role is Role.POINTWISE and each.frame else ends.get(each)) for each in readers]
        if found and (end := found[0]) and end.frame and all(each and each.turn == end.turn for each in found):
            is_small = node.size <= end.frame.base_shape[-1]
            ends |= {node: end} if is_small or node.role is not Role.POINTWISE else {}
            by_turn[end.turn] += [node] * (is_small and node.role is Role.POINTWISE)
    chosen = set()
    for nodes in by_turn.values():
        count = sum(not has_trait(each.equation, Trait.SILENT) for each in nodes if each.equation)
        if count and len(nodes) <= _MOST_OPERATIONS:  # Mere casts share a launch with others.
            with suppress(UnservedError):
                ours_us = costs.work_us(_INSTRUCTIONS * count * max(ends[each].size for each in nodes))
                costs.check_pays(Decision.PARAMETERS, ours_us, costs.launches_us(1))
                chosen.update(nodes)
    return chosen
