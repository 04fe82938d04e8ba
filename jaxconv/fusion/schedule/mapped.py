"""Finds the copies that a sweep can spare: slices and repeats that it reads, and slices and joints that it writes."""

from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from jaxconv.addressing import Stretch
from jaxconv.fusion.assign.graph import Entry, Node
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.fusion.indexing.windows import coarser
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


def destinations(node: Node, storage: Storage) -> list[Node]:
    """The concatenations and the slices into which a sweep can store the value, and itself if anything else reads it.

    Slices that overlap are better read where they lie. If the value stays, so are any that pointwise work reads.
    """
    uses = storage.uses[node]
    if not (node.frame and node.is_float and node in storage.movable) or node.is_owned or len({*uses}) < len(uses):
        return [node]
    takers = [each for each in uses if each and _takes_store(each, node)]
    if stays := len(takers) < len(uses):
        takers = [
            each for each in takers if all(own.name in SLICES and not storage.readers.get(own) for own in each.outputs)
        ]
    found = [output for each in takers for output in each.outputs]
    is_apart = sum(each.size for each in found if each.name in SLICES) <= node.size
    return [node] * stays + found if is_apart and 0 < len(found) <= MOST_PIECES else [node]


def cut_of(part: Node) -> tuple[View, tuple[Stretch, ...]]:
    """The frame of a slice of a value that has one, and where each position of that value goes in the slice."""
    (whole,) = part.inputs
    assert whole.frame
    assert whole.space
    frame = frames.resized(whole.frame, part.aval.shape)
    found = through_map(part, frame, whole.space.instances)
    if not found or any(each.step > 1 for each in found[2]):
        raise IrregularError
    sizes = frame.base_shape[whole.space.instances + 1 :]
    return frame, tuple(replace(each, size=size, start=-each.start) for each, size in zip(found[2], sizes, strict=True))


def _takes_store(entry: Entry, node: Node) -> bool:
    """The other pieces of a concatenation must be of earlier turns."""
    assert node.frame
    assert node.space
    is_alike = all(is_viewable(each.atom) and each.aval.mat == node.aval.mat for each in entry.outputs)
    if not (entry.outputs and is_alike) or any(placement(entry.equation)):
        return False
    pieces = [each for each in entry.inputs if each is not node]
    with suppress(IrregularError):
        if entry.outputs[0].name == "concatenate":
            is_ready = all(each.turn < node.turn and is_viewable(each.atom) for each in pieces)
            is_inner = frames.whole_axis(node.frame, entry.equation.params["dimension"]) > node.space.instances
            return is_ready and is_inner and 0 < len(pieces) < MOST_PIECES
        return entry.outputs[0].name in SLICES and all(map(cut_of, entry.outputs))
    return False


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
        place = frames.whole_axis(frame, axis)
        stretches[place] = Stretch(whole.aval.shape[axis], int(starts[axis]), int(steps[axis]))
    return whole, own, tuple(stretches)


def _repeated(node: Node, frame: View) -> Mapped:
    own, repeats = coarser(frame)
    return node, own, tuple(Stretch(size, repeats=each) for size, each in zip(own.base_shape, repeats, strict=True))
