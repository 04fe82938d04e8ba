"""The expression of a sweep or of a prologue, which reads arrays in the place of a pass's sums."""

from collections.abc import Container, Sequence
from contextlib import suppress

from jaxconv.addressing import Joint, Stretch
from jaxconv.builder import Input, Value
from jaxconv.epilogue import Varies
from jaxconv.fusion.assign.graph import Node, Role
from jaxconv.fusion.assign.roots import gives_array
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.fusion.indexing.windows import in_space
from jaxconv.fusion.jaxprs.primitives import rounded
from jaxconv.fusion.schedule.expressions import Expression, Leaf
from jaxconv.fusion.schedule.mapped import cut_of, destinations, through_map
from jaxconv.fusion.schedule.storage import SLICES, Storage
from jaxconv.ops.pooling import unpooled
from jaxconv.ops.widths import wide
from jaxconv.plan import require
from jaxconv.problem import FLOATS

_MADE_BY_XLA = "XLA makes one of its operands as it reads it"


def _is_gathered(node: Node) -> bool:
    return bool(node.equation and node.equation.params.get("function") is unpooled)


def _is_only_passed_on(node: Node, storage: Storage) -> bool:
    """Whether all its readers are pointwise work that stays with XLA."""
    readers = (each.outputs[0] if each and each.outputs else None for each in storage.uses[node])
    return all(each and each.role is Role.POINTWISE and each not in storage.movable for each in readers)


class SweepExpression(Expression):
    """Its `source`, in the place of a pass's sums, is the first full-size float that it reads, or else a mask.

    `shared` is that of its round. A prologue has none, and reads nothing through a map. A store that is only
    concatenated or sliced goes straight into those results, which are the outputs in its place.

    Raises UnservedError where XLA would move fewer bytes, by taking the work into the operations before or after it.
    """

    def __init__(self, storage: Storage, outputs: Sequence[Node], shared: Container[Node] | None = None) -> None:
        outputs, self._shared = sorted(outputs, key=lambda node: node.role is Role.SUM), shared
        assert outputs[0].space
        self.source: Leaf | None = None
        stores, sums = ([each for each in outputs if (each.role is Role.SUM) == is_sum] for is_sum in (False, True))
        self._copies = {each: [each] if shared is None else destinations(each, storage) for each in stores}
        # Beside a sum over channels or a slice, XLA would spare no read by computing it within another reader too.
        for_passes = {each for each in stores if (shared or self._copies[each][1:]) and storage.is_read_by_pass(each)}
        whole = [each for each in stores if not (each.pixels or each.pooled) and each in self._copies[each]]
        are_written = all(each in for_passes or storage.is_written(each) for each in whole)
        are_written &= not all(each.pooled and _is_only_passed_on(each, storage) for each in outputs)
        require(are_written, "XLA computes it within the operation that reads it")
        for self._source_types in (FLOATS, ("bool",))[: 1 + (shared is not None)]:
            if not self.source:
                super().__init__(storage, outputs[0].space, None, outputs)
        require(self.source, "it reads no array of its own size")
        assert self.source
        aval = self.source.node.aval
        for node in self.replaced:
            others = (each for each in storage.readers.get(node, ()) if not (each.pixels or each.pooled))
            is_read = any(each.role is Role.OTHER and each.turn >= outputs[0].turn for each in others)
            require(not is_read, "XLA takes it together with a sum over other axes")
            require(node in stores or not storage.is_needed_whole(node), "it must be rounded as XLA rounds it")
            require(self.source.node.is_double or not node.is_double, "a sweep of this type has no float64")
        is_alike = all(each.aval.mat == aval.mat for each in outputs)
        require(is_alike and all(each.aval.dtype == wide(aval.dtype) for each in sums), "its types differ")
        self.replaced.update(dict.fromkeys(self.outputs))

    @property
    def inputs(self) -> list[Leaf]:
        assert self.source
        return [self.source, *self.leaves]

    def _is_inside(self, node: Node, frame: View) -> bool:
        return node in self._stores or node in (self._shared or ()) or super()._is_inside(node, frame)

    def _destinations(self, node: Node) -> list[Node]:
        return self._copies[node]

    def _computed(self, node: Node, frame: View) -> Input:
        if not (node.pooled and node in self._stores):
            return super()._computed(node, frame)
        image = node.inputs[0]
        value = self._in_frame(image, image.frame)
        return rounded(self._builder, value, image.atom) if node.pooled.pooling.pick.is_choice else value  # For ties.

    def _store(self, node: Node, value: Value) -> Value:
        if node.pooled:
            return self._builder.store(value, node.aval.dtype.name, pooling=node.pooled.pooling)
        stored, *_ = (self._into(each, node, value) for each in self._copies[node])
        return stored

    def _into(self, whole: Node, node: Node, value: Value) -> Value:
        if whole is node:
            return super()._store(node, value)
        if whole.name in SLICES:
            self.frames[whole], stretches = cut_of(whole)
            return self._builder.store(value, node.aval.dtype.name, map=stretches)
        assert node.frame
        assert whole.equation
        axis, pieces = whole.equation.params["dimension"], list[int | None]()
        for each in whole.inputs:
            pieces.append(None if each is node else len(self.leaves))
            if each is not node:
                frame = frames.resized(node.frame, each.aval.shape)
                self._leaf(each, frame, map=tuple(map(Stretch, frame.base_shape[self._instances + 1 :])))
        self.frames[whole] = frames.resized(node.frame, whole.aval.shape)
        sizes = tuple(each.aval.shape[axis] for each in whole.inputs)
        joint = Joint(frames.whole_axis(node.frame, axis) - self._instances, tuple(pieces), sizes)
        return self._builder.store(value, node.aval.dtype.name, joint=joint)

    def _is_in_memory(self, node: Node) -> bool:
        """XLA would gather a pooling's gradient as it reads it."""
        if node in self._storage.movable:
            return self._storage.is_written(node)
        if node.name in SLICES:
            return node in destinations(node.inputs[0], self._storage)
        return not _is_gathered(node) and (node.role is Role.PASS or bool(node.pooled) or gives_array(node.equation))

    def _gathered(self, node: Node, frame: View) -> Value:
        assert node.equation
        windows, own = in_space(node.equation.params["settings"][0], frame, self._instances)
        self.replaced[node] = None
        values, _ = (self._leaf(each, own, windows=windows) for each in node.inputs)
        return values

    def _operand(self, node: Node, frame: View) -> Value:
        if self._varies(frame) is Varies.ALL:
            takes_maps = self._shared is not None and not (frames.is_full(frame) and self._is_in_memory(node))
            if takes_maps and _is_gathered(node) and frames.is_full(frame):
                with suppress(IrregularError):
                    return self._gathered(node, frame)
            if takes_maps and (found := through_map(node, frame, self._instances)):
                require(self._is_in_memory(found[0].base) or not frames.is_full(frame), _MADE_BY_XLA)
                self.replaced.update({node: None} if found[0] is not node else {})
                return self._leaf(*found[:2], map=found[2])
            is_in_order = (
                frames.are_alike(node.frame, frame) if node.frame else not frame.is_copy(range(len(frame.base_shape)))
            )
            require(self._is_in_memory(node) and is_in_order and frames.is_full(frame), _MADE_BY_XLA)
            if node.aval.dtype.name in self._source_types and not self.source:
                self.source = Leaf(node, frame, tuple(range(len(frame.base_shape))))
                return self._builder.sum
        return self._leaf(node, frame)
