"""Finds out whether a pass can take over a map: only if that and the pass's own padding are repeats and padding."""

from typing import NamedTuple

import numpy as np

from jaxconv.fusion.indexing.maps import Map, through
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.fills import Fill
from jaxconv.problem import Axis

_TRIES = 16  # Repeats and padding hold a pixel several times, and the most central is likeliest.


class Copy(NamedTuple):
    """The pass reads an image with each pixel repeated `factors` times, as it reads an x with these `axes`.

    Their padding has zeros, but for the image's pixels in `fills`. `frame` places a value of the program in the image.
    """

    frame: View
    axes: tuple[Axis, ...]
    factors: tuple[int, ...]
    fills: tuple[Fill, ...]

    @staticmethod
    def of(found: Map, convolution: Convolution) -> "Copy":
        """Raises IrregularError if it is no such copy."""
        fills, sizes = convolution.fills or (Fill(),) * len(found.sources), found.frame.base_shape[found.first : -1]
        axes, fills = zip(*map(_along, convolution.axes, fills, found.sources, sizes, found.factors), strict=True)
        return Copy(found.frame, axes, found.factors, fills)


def _along(axis: Axis, fill: Fill, sources: np.ndarray | None, size: int, factor: int) -> tuple[Axis, Fill]:
    if sources is None:
        return axis, fill
    sides = range(-axis.low, 0), range(axis.size, axis.size + axis.high)
    before, after = (through(np.array([fill.source(at, axis.size) for at in side], int), sources) for side in sides)
    read = np.concatenate([before, sources, after])
    start = _start(read, size, factor)
    end, low, high = start + size * factor, min(axis.low, 0), min(axis.high, 0)
    own = Axis(size * factor, axis.taps, axis.stride, axis.dilation, start + low, len(read) - end + high)
    return own, Fill.of(read[: max(start, 0)], read[end:])


def _start(read: np.ndarray, size: int, factor: int) -> int:
    """Where the image's first pixel would be. Its ends may be cut off, so it is found by its middle."""
    offers = (np.flatnonzero(read == size // 2) - size // 2 * factor).tolist()
    for first in sorted(offers, key=lambda first: (abs(2 * first + size * factor - len(read)), first))[:_TRIES]:
        inside = np.arange(max(first, 0), min(first + size * factor, len(read)))
        if np.array_equal(read[inside], (inside - first) // factor):
            return first
    raise IrregularError
