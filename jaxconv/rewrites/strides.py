"""The rewrite for a widely strided filter on few channels, as in a stem or a patch embedding."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

import jax

from jaxconv.kernels.geometry import ceil_div
from jaxconv.problem import Axis, Problem
from jaxconv.rewrites.way import Way, padded, with_axes

_FEW_CHANNELS = 16
_LEAST_CHANNELS = 32  # With fewer in the copy, it takes longer than the kernel gains.


class Strides(Way):
    """The pixels of x within one stride, along all axes, become the channels of one. The stride is then 1."""

    copy_factor = 1.0  # It moves runs of a whole stride's pixels, and keeps up with memory.

    @staticmethod
    def numbers(outer: Problem) -> Iterator[int]:
        """`blocks` does as much for the last axis alone, and may need no copy."""
        pixels = [*map(_pixels, outer.axes)]
        if (
            outer.channels <= _FEW_CHANNELS
            and prod(pixels[:-1]) > 1
            and prod(pixels) * outer.channels >= _LEAST_CHANNELS
        ):
            yield 0

    @cached_property
    def inner(self) -> Problem:
        outer = self.outer
        channels = outer.channels * prod(map(_pixels, outer.axes))
        return replace(with_axes(outer, [*map(_folded, outer.axes)]), channels=channels)

    @property
    def words(self) -> str:
        return "strides as channels"

    def mapped(self, tensor: str, array: jax.Array) -> jax.Array:
        axes, first = self.outer.axes, int(tensor == "x")
        sizes: list[int] = []
        for index, axis in enumerate(axes):
            size, pixels = _folded(axis).size if tensor == "x" else _folded(axis).taps, _pixels(axis)
            if pixels > 1:
                array = padded(array, first + index, axis.low if tensor == "x" else 0, size * pixels)
            sizes += [size, pixels]
        array = array.reshape(*array.shape[:first], *sizes, self.outer.groups if tensor == "x" else 1, -1)
        end = first + len(sizes)
        return array.transpose(*range(first), *range(first, end + 1, 2), *range(first + 1, end + 2, 2))

    def keeps(self, tensor: str) -> bool:
        return tensor == "y"

    def fills(self, tensor: str) -> bool:
        if tensor == "x":
            return any(axis.low > 0 or axis.giving(axis.out).high > 0 for axis in self.outer.axes)
        return self.inner.elements(tensor) > self.outer.elements(tensor)


def _pixels(axis: Axis) -> int:
    return axis.stride if axis.dilation == 1 and axis.taps >= axis.stride else 1


def _folded(axis: Axis) -> Axis:
    """The copy holds the padding too."""
    taps = ceil_div(axis.taps, axis.stride)
    return Axis(axis.out + taps - 1, taps) if _pixels(axis) > 1 else axis
