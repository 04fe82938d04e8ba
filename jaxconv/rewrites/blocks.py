"""The rewrite for a long or widely strided filter on few channels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp

from jaxconv.kernels.geometry import ceil_div
from jaxconv.problem import Axis, Problem
from jaxconv.rewrites.way import Way, banded, padded, with_axes

_FEW_CHANNELS = 16
_LEAST_TAPS = 5
_LONG_STRIDE = 8  # TMA takes none longer.
_MOST_PIXELS = 128


class Blocks(Way):
    """Along the last axis, `number` pixels of y become the channels of one, and so do as many strides of x.

    The filter is then a row of banded matrices. The zeros around the band waste little if it is longer than a block.
    """

    @staticmethod
    def numbers(outer: Problem) -> Iterator[int]:
        axis = outer.axes[-1]
        is_thin = min(outer.channels, outer.features) <= _FEW_CHANNELS and axis.taps >= _LEAST_TAPS
        if axis.dilation > 1 or not (is_thin or axis.stride > _LONG_STRIDE):
            return
        for pixels in (2**power for power in range(_MOST_PIXELS.bit_length())):
            narrow = pixels * min(axis.stride * outer.channels, outer.features)
            is_short = pixels == 1 or (pixels * axis.stride <= 2 * axis.taps and pixels <= axis.out and narrow <= 128)
            if pixels * axis.stride > 1 and narrow >= 8 and is_short:
                yield pixels

    @cached_property
    def inner(self) -> Problem:
        outer, (*others, axis) = self.outer, self.outer.axes
        x_block, y_block = self._block("x"), self._block("y")
        taps = ceil_div(self._start + (y_block - 1) * axis.stride + axis.taps, x_block)
        last = Axis(ceil_div(axis.size, x_block), taps, low=ceil_div(axis.low, x_block))
        return replace(
            with_axes(outer, [*others, last.giving(ceil_div(axis.out, y_block))]),
            channels=x_block * outer.channels,
            features=y_block * outer.features,
        )

    @property
    def words(self) -> str:
        return f"blocks of {self._block('x')} pixels as channels"

    def mapped(self, tensor: str, array: jax.Array) -> jax.Array:
        outer, axis = self.outer, self.outer.axes[-1]
        if tensor == "w":
            pixels = self.inner.taps * axis.taps // outer.taps * self._block("x")
            array = array.reshape(-1, axis.taps, outer.channels, outer.groups, outer.features)
            return jnp.moveaxis(banded(array, 1, pixels, self.number, axis.stride, self._start), 1, -2)
        block, (size, channels) = self._block(tensor), array.shape[-2:]
        array = padded(array, -2, 0, ceil_div(size, block) * block)
        return array.reshape(*array.shape[:-2], -1, block, outer.groups, channels // outer.groups).swapaxes(-2, -3)

    def keeps(self, tensor: str) -> bool:
        return super().keeps(tensor) and (
            self.number == 1 if tensor == "w" else 1 in (self.outer.groups, self._block(tensor))
        )

    def repeats(self, tensor: str) -> bool:
        return tensor == "w" and self.number > 1

    def fills(self, tensor: str) -> bool:
        return self.inner.elements(tensor) > self.outer.elements(tensor)

    def _block(self, image: str) -> int:
        return self.number * (self.outer.axes[-1].stride if image == "x" else 1)

    @property
    def _start(self) -> int:
        """Where a block's first window starts in its block of x."""
        return -self.outer.axes[-1].low % self._block("x")
