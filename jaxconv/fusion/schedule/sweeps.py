"""Gathers the pointwise work and the sums that no epilogue can take into *sweeps*, which are kernels of ours.

What follows a pass in its turn comes in *rounds*. Odd rounds have pointwise work and sums over pixels, and even ones
all else, such as the small arithmetic that finishes a sum. So nothing in one round waits for a sum of the same round.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from jaxconv.epilogue import Value, Varies
from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import View
from jaxconv.fusion.jaxprs.pointwise import operation_name
from jaxconv.fusion.schedule.expressions import Expression, Leaf
from jaxconv.fusion.schedule.storage import Storage
from jaxconv.fusion.simplify.pooling import pooling_gradient
from jaxconv.ops.epilogue import wide
from jaxconv.plan import require


def in_rounds(entries: Sequence[Entry], storage: Storage) -> Iterator[tuple[list[Entry], list[list[Node]]]]:
    """The entries of each round of one turn, and the results of each sweep that could take their place."""
    numbers: dict[Node, int] = {}
    rounds, effects = defaultdict[int, list[Entry]](list), 0
    for entry in entries:
        node = entry.outputs[0] if entry.outputs else None
        frame = node and _frame(node, storage)
        number = max((numbers.get(each, 0) for each in entry.inputs), default=0)
        if frame:  # A value that lies otherwise is not at hand in the same thread.
            is_apart = (
                not (each.frame and frames.are_alike(each.frame, frame))
                for each in entry.inputs
                if numbers.get(each) == number
            )
            number = number + 2 * any(is_apart) if number % 2 else number + 1
        elif not (node and node.role is Role.RENAMING):
            number += number % 2
        if entry.equation.effects:
            number = effects = max(number, effects)
        numbers.update(dict.fromkeys(entry.outputs, number))
        rounds[number].append(entry)
    for _, own in sorted(rounds.items()):
        results = defaultdict[Hashable, list[Node]](list)
        for node in (node for entry in own for node in entry.outputs):
            if (frame := _frame(node, storage)) and (node.role is Role.SUM or node in storage.stored):
                results[frame.base_shape, node.space and node.space.instances].append(node)
        yield own, [*results.values()]


def _frame(node: Node, storage: Storage) -> View | None:
    """That of the value or of its terms, if a sweep could compute it."""
    is_pointwise = node.role is Role.POINTWISE and node in storage.movable
    frame = node.frame if is_pointwise else node.summed
    return frame if frame and frames.is_full(frame) and not node.is_owned else None


def _is_materialized(node: Node) -> bool:
    """Whether a value that is joined to no pass is in memory. XLA would gather a pooling's gradient for each reader."""
    return not node.equation or (node.name == "jit" and operation_name(node.equation) == pooling_gradient.__name__)


class SweepExpression(Expression):
    """It takes the first full-size value that it reads in the place of a pass's sums. That is the leaf `source`.

    Raises UnservedError where XLA would move fewer bytes, by taking the work into the operations before or after it.
    """

    def __init__(self, storage: Storage, outputs: Sequence[Node]) -> None:
        outputs = sorted(outputs, key=lambda node: node.role is Role.SUM)
        assert outputs[0].space
        self.source: Leaf | None = None
        stores, sums = ([each for each in outputs if (each.role is Role.SUM) == is_sum] for is_sum in (False, True))
        require(all(map(storage.is_written, stores)), "XLA computes it within the operation that reads it")
        super().__init__(storage, outputs[0].space, None, outputs)
        require(self.source, "it reads no float array of its own size")
        assert self.source
        aval = self.source.node.aval
        for node in self.replaced:
            is_read = any(each.role is Role.OTHER for each in storage.readers.get(node, ()))
            require(not is_read, "XLA takes it together with a sum over other axes")
            require(node in stores or not storage.is_needed_whole(node), "it must be rounded as XLA rounds it")
            require(self.source.node.is_double or not node.is_double, "a sweep of this type has no float64")
        is_alike = all(each.aval.mat == aval.mat for each in outputs)
        require(is_alike and all(each.aval.dtype == wide(aval.dtype) for each in sums), "its types differ")

    @property
    def inputs(self) -> list[Leaf]:
        assert self.source
        return [self.source, *self.leaves]

    def _is_inside(self, node: Node, frame: View) -> bool:
        return node in self._stores or super()._is_inside(node, frame)

    def _operand(self, node: Node, frame: View) -> Value:
        if self._varies(frame) is Varies.ALL:
            is_in_memory = self._storage.is_written(node) if node in self._storage.movable else _is_materialized(node)
            is_in_order = (
                frames.are_alike(node.frame, frame) if node.frame else not frame.is_copy(range(len(frame.base_shape)))
            )
            require(
                is_in_memory and is_in_order and frames.is_full(frame), "XLA makes one of its operands as it reads it"
            )
            if node.is_float and not self.source:
                self.source = Leaf(node, frame, tuple(range(len(frame.base_shape))))
                return self._builder.sum
        return self._leaf(node, frame)
