"""Finds out whether a pass can take over a map: only if that and the pass's own padding are repeats and padding."""

from typing import NamedTuple

import numpy as np

from jaxconv.fusion.indexing.maps import Map, through
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.fills import ZERO, Fill
from jaxconv.problem import Axis

_TRIES = 4  # Wrapped padding holds the image several times, and any of those will do.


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
        return Copy(found.frame, *zip(*map(_along, convolution.axes, fills, found.sources, sizes), strict=True))


def _along(axis: Axis, fill: Fill, sources: np.ndarray | None, size: int) -> tuple[Axis, int, Fill]:
    if sources is None:
        return axis, 1, fill
    sides = range(-axis.low, 0), range(axis.size, axis.size + axis.high)
    before, after = (through(np.array([fill.source(at, axis.size) for at in side], int), sources) for side in sides)
    read = np.concatenate([before, sources, after])
    factor, start = _placed(read, size)
    end, low, high = start + size * factor, min(axis.low, 0), min(axis.high, 0)
    own = Axis(size * factor, axis.taps, axis.stride, axis.dilation, start + low, len(read) - end + high)
    return own, factor, Fill.of(read[: max(start, 0)], read[end:])


def _placed(read: np.ndarray, size: int) -> tuple[int, int]:
    """How often each pixel is repeated, and where the first would be. The ends of the image may be cut off."""
    starts = np.flatnonzero(np.diff(read, prepend=ZERO - 1))
    lengths, pixels = np.diff(starts, append=len(read)), read[starts]
    longest = np.zeros(size + 1, int)  # ZERO indexes the last.
    np.maximum.at(longest, pixels, lengths)
    if not (seen := np.flatnonzero(longest[:size])).size:
        raise IrregularError
    factor, middle = int(np.quantile(longest[seen], 0.5, method="lower")), seen[len(seen) // 2]
    runs = zip(starts[pixels == middle], lengths[pixels == middle], strict=True)
    offers = {int(start + spare - middle * factor) for start, length in runs for spare in (0, length - factor)}
    for first in sorted(offers, key=lambda first: (abs(2 * first + size * factor - len(read)), first))[:_TRIES]:
        inside = np.arange(max(first, 0), min(first + size * factor, len(read)))
        if np.array_equal(read[inside], (inside - first) // factor):
            return factor, first
    raise IrregularError
