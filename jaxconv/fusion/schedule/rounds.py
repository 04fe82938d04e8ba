"""Gathers the pointwise work and the sums that no epilogue can take into *sweeps*, which are kernels of ours.

What follows a pass in its turn comes in *rounds*. Odd rounds have pointwise work and sums over pixels, and even ones
all else, such as the small arithmetic that finishes a sum. So nothing in one round waits for such a sum of the same
round. A sum over channels is finished within a sweep, so it and its arithmetic stay in the round of its terms.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import View
from jaxconv.fusion.schedule.storage import Storage


class Round(NamedTuple):
    """`sweeps` has the results of each that could take the place of entries.

    `shared` are the sums over channels, and the values that follow from those for all of a pixel's channels alike.
    """

    entries: list[Entry]
    sweeps: list[list[Node]]
    shared: set[Node]


def in_rounds(entries: Sequence[Entry], storage: Storage) -> Iterator[Round]:
    """Those of one turn."""
    numbers, shared = dict[Node, int](), set[Node]()
    rounds, effects = defaultdict[int, list[Entry]](list), 0
    for entry in entries:
        node = entry.outputs[0] if entry.outputs else None
        frame = node and _frame(node, storage)
        number = max((numbers.get(each, 0) for each in entry.inputs), default=0)
        latest = [each for each in entry.inputs if numbers.get(each) == number]
        if node and frame:  # A value that lies otherwise is not at hand in the same thread.
            are_near = all(each in shared or (each.frame and frames.are_alike(each.frame, frame)) for each in latest)
            number = number + 2 * (not are_near) if number % 2 else number + 1
            shared.update([node] * node.is_channel_sum)
        elif node and (node.pixels or node.is_free) and latest and shared.issuperset(latest):
            shared.add(node)
        elif not (node and node.role is Role.RENAMING):
            number += number % 2
        if entry.equation.effects:
            number = effects = max(number, effects)
        numbers.update(dict.fromkeys(entry.outputs, number + bool(node and node.pooled)))  # No thread goes on with it.
        rounds[number].append(entry)
    for _, own in sorted(rounds.items()):
        nodes, results = [node for entry in own for node in entry.outputs], defaultdict[Hashable, list[Node]](list)
        kept = [each for each in nodes if _is_result(each, storage) and _frame(each, storage)]
        for node in (*kept, *(_needed_later(nodes, kept, shared, storage) if shared else ())):
            frame = node.pixels or _frame(node, storage)
            results[frame and frame.base_shape, node.space and node.space.instances].append(node)
        yield Round(own, [*results.values()], shared.intersection(nodes))


def _needed_later(nodes: Sequence[Node], kept: Sequence[Node], shared: set[Node], storage: Storage) -> list[Node]:
    """The values for each pixel that more than the round's own results need."""
    offered = [each for each in nodes if each in shared and each.pixels and each.role is not Role.RENAMING]
    ends, inside = {*kept, *offered}, {*nodes}

    @cache
    def is_needed(node: Node) -> bool:
        readers = (entry.outputs[0] if entry and entry.outputs else None for entry in storage.uses[node])
        return any(not each or (each not in ends and (not is_on_the_way(each) or is_needed(each))) for each in readers)

    def is_on_the_way(node: Node) -> bool:
        return node in inside and (node in shared or node.role is Role.RENAMING or storage.is_computed(node))

    return [*filter(is_needed, offered)]


def _is_result(node: Node, storage: Storage) -> bool:
    return node.role is Role.SUM or bool(node.pooled) or node in storage.stored


def _frame(node: Node, storage: Storage) -> View | None:
    """That of the value or of its terms, if a sweep could compute it."""
    is_pointwise = node.role is Role.POINTWISE and node in storage.movable
    frame = node.frame if is_pointwise else node.inputs[0].frame if node.is_channel_sum or node.pooled else node.summed
    return frame if frame and frames.is_full(frame) and not node.is_owned else None
