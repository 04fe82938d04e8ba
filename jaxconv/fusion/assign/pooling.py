"""Finds the max and min poolings and the padded copies that a sweep can store, as it computes their operand."""

from contextlib import suppress
from dataclasses import replace

from jaxconv.addressing import Pick, Pooling, Window
from jaxconv.fusion.assign.graph import Node, Pooled
from jaxconv.fusion.assign.statistics import Reach
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import IrregularError
from jaxconv.fusion.indexing.windows import coarser, in_space, is_plain, pooling_of
from jaxconv.kernels.sweep.cells import is_held
from jaxconv.ops.pooling import pooled

_PICKS = {"reduce_max": Pick.MAXIMUM, "reduce_min": Pick.MINIMUM}


def note_pooling(node: Node, reach: Reach) -> None:
    """An extreme that comes back into pointwise work of its operand's size may meet that operand, as in `x - maximum`.

    XLA keeps such a one, so that both have the same bits.
    """
    if node.inputs and (image := node.inputs[0]).frame and frames.is_full(image.frame) and node.size:
        with suppress(IrregularError):
            found = _found(node)
            if found and is_held(found.pooling) and (found.pooling.pick.is_choice or reach.size < image.size):
                node.pooled, node.space = found, node.space or image.space


def _found(node: Node) -> Pooled | None:
    equation, image = node.equation, node.inputs[0]
    assert equation
    assert image.frame
    assert image.space
    instances = image.space.instances
    if node.name in _PICKS and is_plain(equation, image.atom):
        frame, sizes = coarser(frames.summed(image.frame, equation.params["axes"]))
        windows = tuple(Window(count, size, size) for count, size in zip(frame.base_shape, sizes, strict=True))
        is_spatial = max(*sizes[: instances + 1], sizes[-1]) == 1
        return Pooled(Pooling(_PICKS[node.name], windows[instances + 1 : -1]), frame) if is_spatial else None
    is_ours = equation.params.get("function") is pooled
    own = equation.params["settings"] if is_ours else pooling_of(equation)
    if not own or len(node.inputs) > 1:
        return None
    windows, frame = in_space(own.windows, image.frame, instances)
    return Pooled(replace(own, windows=windows), frame)
