"""Finds the copies that a sweep can spare: slices and repeats that it reads, and concatenations that it writes."""

from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from math import prod

from jaxconv.epilogue import Stretch
from jaxconv.fusion.assign.graph import Node
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.fusion.jaxprs.atoms import is_viewable
from jaxconv.fusion.schedule.storage import SLICES, Storage
from jaxconv.internals import placement
from jaxconv.problem import MOST_PIECES

Mapped = tuple[Node, View, tuple[Stretch, ...]]


def through_map(node: Node, frame: View, instances: int) -> Mapped | None:
    """The array, its frame, and the stretches by which the sweep finds the value in it."""
    if frame.is_copy(range(len(frame.base_shape))):
        return None
    try:
        found = _sliced(node, frame) if frames.is_full(frame) else _repeated(node, frame)
    except IrregularError:
        return None
    is_whole = found and found[2][: instances + 1] == tuple(map(Stretch, frame.base_shape[: instances + 1]))
    is_cut = found and found[2][-1].step == found[2][-1].repeats == 1
    return (*found[:2], found[2][instances + 1 :]) if found and is_whole and is_cut else None


def joint_after(node: Node, storage: Storage) -> Node | None:
    """The concatenation that alone reads it, if its other pieces are of earlier turns."""
    entry, *others = storage.uses[node]
    if others or not entry or not node.frame or not node.space or not entry.outputs:
        return None
    whole, pieces = entry.outputs[0], [each for each in entry.inputs if each is not node]
    if whole.name != "concatenate" or any(placement(entry.equation)) or not node.is_float:
        return None
    is_ready = all(each.turn < node.turn and is_viewable(each.atom) for each in pieces) and len(pieces) < MOST_PIECES
    with suppress(IrregularError):
        is_inner = frames.whole_axis(node.frame, entry.equation.params["dimension"]) > node.space.instances
        return whole if pieces and is_ready and is_inner and whole.aval.mat == node.aval.mat else None
    return None


def _sliced(node: Node, frame: View) -> Mapped | None:
    """Each axis that it cuts must be a whole one of the space."""
    if node.name not in SLICES or not node.equation:
        return None
    (whole,), given = node.inputs, node.equation.params
    starts, steps = [*given.get("start_indices", [0] * node.aval.ndim)], given.get("strides") or [1] * node.aval.ndim
    if node.name == "split":
        starts[given["axis"]] = [0, *accumulate(given["sizes"])][node.equation.outvars.index(node.atom)]
    own = frames.resized(frame, whole.aval.shape)
    stretches = [*map(Stretch, own.base_shape)]
    for axis in (axis for axis, size in enumerate(whole.aval.shape) if size != node.aval.shape[axis]):
        stretches[frames.whole_axis(frame, axis)] = Stretch(whole.aval.shape[axis], int(starts[axis]), int(steps[axis]))
    return whole, own, tuple(stretches)


def _repeated(node: Node, frame: View) -> Mapped | None:
    """Its frame may lack only the fastest factors of each axis."""
    stretches = []
    for axis, size in enumerate(frame.base_shape):
        own = [each for each in frame.factors if each.axis == axis]
        count = prod(each.size for each in own)
        if count * min((each.step for each in own), default=size) != size:
            return None
        stretches.append(Stretch(count, repeats=size // count))
    axes = (tuple(e._replace(step=e.step // stretches[e.axis].repeats) for e in axis) for axis in frame.axes)
    return node, replace(frame, base_shape=tuple(each.size for each in stretches), axes=tuple(axes)), tuple(stretches)
