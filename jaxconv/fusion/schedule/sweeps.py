"""Gathers the pointwise work and the sums that no epilogue can take into *sweeps*, which are kernels of ours.

What follows a pass in its turn comes in *rounds*. Odd rounds have pointwise work and sums over pixels, and even ones
all else, such as the small arithmetic that finishes a sum. So nothing in one round waits for such a sum of the same
round. A sum over channels is finished within a sweep, so it and its arithmetic stay in the round of its terms.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from jaxconv.builder import Value
from jaxconv.epilogue import Joint, Stretch, Varies
from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.assign.roots import gives_array
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import View
from jaxconv.fusion.jaxprs.pointwise import operation_name
from jaxconv.fusion.schedule.expressions import Expression, Leaf
from jaxconv.fusion.schedule.mapped import joint_after, through_map
from jaxconv.fusion.schedule.storage import Storage
from jaxconv.fusion.simplify.pooling import pooling_gradient
from jaxconv.ops.epilogue import wide
from jaxconv.plan import require
from jaxconv.problem import FLOATS

_MADE_BY_XLA = "XLA makes one of its operands as it reads it"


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
        numbers.update(dict.fromkeys(entry.outputs, number))
        rounds[number].append(entry)
    for _, own in sorted(rounds.items()):
        nodes, results = [node for entry in own for node in entry.outputs], defaultdict[Hashable, list[Node]](list)
        kept = [each for each in nodes if (each.role is Role.SUM or each in storage.stored) and _frame(each, storage)]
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


def _frame(node: Node, storage: Storage) -> View | None:
    """That of the value or of its terms, if a sweep could compute it."""
    is_pointwise = node.role is Role.POINTWISE and node in storage.movable
    frame = node.frame if is_pointwise else node.inputs[0].frame if node.is_channel_sum else node.summed
    return frame if frame and frames.is_full(frame) and not node.is_owned else None


def _is_materialized(node: Node) -> bool:
    """Whether a value that is joined to no pass is in memory. XLA would gather a pooling's gradient for each reader."""
    is_gathered = node.equation and node.name == "jit" and operation_name(node.equation) == pooling_gradient.__name__
    return bool(is_gathered) or node.role is Role.PASS or gives_array(node.equation)


class SweepExpression(Expression):
    """Its `source`, in the place of a pass's sums, is the first full-size float that it reads, or else a mask.

    `shared` is that of its round. A prologue has none, and reads nothing through a map. A store that is only
    concatenated goes straight into that whole, which `joints` has, and which is the output in its place.

    Raises UnservedError where XLA would move fewer bytes, by taking the work into the operations before or after it.
    """

    def __init__(self, storage: Storage, outputs: Sequence[Node], shared: Container[Node] | None = None) -> None:
        outputs, self._shared = sorted(outputs, key=lambda node: node.role is Role.SUM), shared
        assert outputs[0].space
        self.source: Leaf | None = None
        stores, sums = ([each for each in outputs if (each.role is Role.SUM) == is_sum] for is_sum in (False, True))
        found = ((each, joint_after(each, storage)) for each in stores if shared is not None)
        self.joints = {each: whole for each, whole in found if whole}
        # Beside a sum over channels, XLA would not spare a read by computing the value within another reader too.
        for_passes = {each for each in stores if shared and storage.is_read_by_pass(each)}
        are_written = all(e.pixels or e in self.joints or e in for_passes or storage.is_written(e) for e in stores)
        require(are_written, "XLA computes it within the operation that reads it")
        for self._source_types in (FLOATS, ("bool",))[: 1 + (shared is not None)]:
            if not self.source:
                super().__init__(storage, outputs[0].space, None, outputs)
        require(self.source, "it reads no array of its own size")
        assert self.source
        aval = self.source.node.aval
        for node in self.replaced:
            others = (each for each in storage.readers.get(node, ()) if each.role is Role.OTHER and not each.pixels)
            is_read = any(each.turn >= outputs[0].turn for each in others)
            require(not is_read, "XLA takes it together with a sum over other axes")
            require(node in stores or not storage.is_needed_whole(node), "it must be rounded as XLA rounds it")
            require(self.source.node.is_double or not node.is_double, "a sweep of this type has no float64")
        is_alike = all(each.aval.mat == aval.mat for each in outputs)
        require(is_alike and all(each.aval.dtype == wide(aval.dtype) for each in sums), "its types differ")
        self.outputs = [self.joints.get(each, each) for each in self.outputs]
        self.replaced.update(dict.fromkeys(self.joints.values()))

    @property
    def inputs(self) -> list[Leaf]:
        assert self.source
        return [self.source, *self.leaves]

    def _is_inside(self, node: Node, frame: View) -> bool:
        return node in self._stores or node in (self._shared or ()) or super()._is_inside(node, frame)

    def _store(self, node: Node, value: Value) -> Value:
        if not (whole := self.joints.get(node)):
            return super()._store(node, value)
        assert node.frame
        assert whole.equation
        axis, pieces = whole.equation.params["dimension"], list[int | None]()
        for each in whole.inputs:
            pieces.append(None if each is node else len(self.leaves))
            if each is not node:
                frame = frames.resized(node.frame, each.aval.shape)
                self._leaf(each, frame, tuple(map(Stretch, frame.base_shape[self._instances + 1 :])))
        self.frames[whole] = frames.resized(node.frame, whole.aval.shape)
        sizes = tuple(each.aval.shape[axis] for each in whole.inputs)
        joint = Joint(frames.whole_axis(node.frame, axis) - self._instances, tuple(pieces), sizes)
        return self._builder.store(value, node.aval.dtype.name, joint=joint)

    def _is_in_memory(self, node: Node) -> bool:
        return self._storage.is_written(node) if node in self._storage.movable else _is_materialized(node)

    def _operand(self, node: Node, frame: View) -> Value:
        if self._varies(frame) is Varies.ALL:
            if self._shared is not None and (found := through_map(node, frame, self._instances)):
                require(self._is_in_memory(found[0].base) or not frames.is_full(frame), _MADE_BY_XLA)
                self.replaced.update({node: None} if found[0] is not node else {})
                return self._leaf(*found)
            is_in_order = (
                frames.are_alike(node.frame, frame) if node.frame else not frame.is_copy(range(len(frame.base_shape)))
            )
            require(self._is_in_memory(node) and is_in_order and frames.is_full(frame), _MADE_BY_XLA)
            if node.aval.dtype.name in self._source_types and not self.source:
                self.source = Leaf(node, frame, tuple(range(len(frame.base_shape))))
                return self._builder.sum
        return self._leaf(node, frame)
