"""Reads the windows of max and min pooling, and places them in a space."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv.addressing import Pick, Pooling, Window
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.internals import placement
from jaxconv.problem import FLOATS

_MOST_TAPS = 127  # A choice has one byte.
_PICKS = {"reduce_window_max": Pick.MAXIMUM, "reduce_window_min": Pick.MINIMUM}


def pooling_of(equation: JaxprEqn) -> Pooling | None:
    """That of a pooling, or the choices that its gradient needs. It has a window for each axis of the last operand."""
    name, given = name_of(equation), equation.params
    if name == "select_and_scatter_add":
        pick, small = Pick.ARGMAX if given["select_prim"] is lax.ge_p else Pick.ARGMIN, equation.invars[0]
    elif name in _PICKS and {*given["base_dilation"], *given["window_dilation"]} == {1}:
        pick, small = _PICKS[name], equation.outvars[0]
    else:
        return None
    if not (is_viewable(small) and is_plain(equation, equation.invars[-1])):
        return None
    steps = zip(shape_of(small), given["window_dimensions"], given["window_strides"], given["padding"], strict=True)
    found = Pooling(
        pick, tuple(Window(count, int(taps), int(stride), int(ends[0])) for count, taps, stride, ends in steps)
    )
    is_outside = all(min(ends) >= 0 for ends in given["padding"])
    return (
        found if is_outside and found.taps <= _MOST_TAPS and is_unsharded(found.windows, equation.invars[-1]) else None
    )


def is_plain(equation: JaxprEqn, image: Any) -> bool:
    return is_viewable(image) and type_of(image).dtype.name in FLOATS and not any(placement(equation))


def is_unsharded(windows: Sequence[Window], image: Any) -> bool:
    axes = zip(type_of(image).sharding.spec, windows, shape_of(image), strict=True)
    return all(name is None or window == Window(size) for name, window, size in axes)


def in_space(windows: Sequence[Window], frame: View, instances: int) -> tuple[tuple[Window, ...], View]:
    """Those of the space's spatial axes, from those of a value in this frame, and the frame of the pooled value.

    Raises IrregularError unless they lie along whole spatial axes, in the same order, so that ties go the same way.
    """
    own, last = [*map(Window, frame.base_shape)], instances
    for axis, window in (each for each in enumerate(windows) if each[1] != Window(frame.shape[each[0]])):
        if not last < (last := frames.whole_axis(frame, axis)) < len(own) - 1:
            raise IrregularError
        own[last] = window
    return tuple(own[instances + 1 : -1]), frames.resized(frame, [each.count for each in windows])


def coarser(frame: View) -> tuple[View, list[int]]:
    """If a value lacks only the fastest factors of each axis: its frame in a space without them, and their sizes."""
    counts = [prod(each.size for each in frame.factors if each.axis == at) for at in range(len(frame.base_shape))]
    repeats = [size // count for size, count in zip(frame.base_shape, counts, strict=True)]
    if any(each.step < repeats[each.axis] for each in frame.factors):
        raise IrregularError
    axes = (tuple(each._replace(step=each.step // repeats[each.axis]) for each in axis) for axis in frame.axes)
    return replace(frame, base_shape=tuple(counts), axes=tuple(axes)), repeats
