"""The rewrite for a large filter with very few channels on one side."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.problem import Axis, Problem
from jaxconv.rewrites.way import Way, padded, with_axes

_FEW_CHANNELS = 8
_LEAST_TAPS = 25  # With fewer, a kernel keeps up with memory even if most of its columns are idle.
_MOST_TAPS = 64  # Each is an operand of XLA's copy.
_SMALL_COPY = 32  # In channels. A copy with more must have no more than the other image.


class Unfold(Way):
    """The taps of some axes become channels of the narrow image, which is repeated with a shift for each of them.

    The lowest bit of `number` is set if that image is y, and the bits above it name the axes.
    """

    # Each shift touches a few bytes of every sector of the copy. One timed pass suggests less, but this is not fitted.
    copy_factor = 2.5

    @staticmethod
    def numbers(outer: Problem) -> Iterator[int]:
        """The outer axes go first, as the kernels and `blocks` make most of the taps of the last."""
        if outer.taps < _LEAST_TAPS or outer.is_depthwise or outer.dtype == "int8":
            return
        for is_y, (own, other) in enumerate([(outer.channels, outer.features), (outer.features, outer.channels)]):
            number, taps = is_y, 1
            for index, axis in enumerate(outer.axes) if own <= min(other, _FEW_CHANNELS) else ():
                if axis.taps > 1 and (axis.stride == 1 or not is_y):
                    number, taps = number | 2 << index, taps * axis.taps
                    if taps <= _MOST_TAPS and own * taps <= max(other, _SMALL_COPY):
                        yield number

    @cached_property
    def inner(self) -> Problem:
        outer, is_x = self.outer, self._image == "x"
        axes = [
            Axis(axis.out if is_x else axis.size, 1) if index in self._unfolded else axis
            for index, axis in enumerate(outer.axes)
        ]
        if is_x:
            return replace(with_axes(outer, axes), channels=self._taps * outer.channels)
        return replace(with_axes(outer, axes), features=self._taps * outer.features)

    @property
    def words(self) -> str:
        return f"{self._taps} taps as channels of {self._image}"

    def mapped(self, tensor: str, array: jax.Array) -> jax.Array:
        array, rank = array.reshape(*array.shape[:-1], self.outer.groups, -1), len(self.outer.axes)
        if tensor == "w":  # Its last axes are the channels, the groups and the features.
            first = rank - len(self._unfolded) + 2 * (self._image == "y")
            return jnp.moveaxis(array, self._unfolded, range(first, first + len(self._unfolded)))
        copies = [array]
        for index in self._unfolded:
            copies = [self._shifted(each, index, tap) for each in copies for tap in range(self.outer.axes[index].taps)]
        return lax.concatenate(copies, rank + 2)

    def keeps(self, tensor: str) -> bool:
        return tensor not in ("w", self._image)

    def repeats(self, tensor: str) -> bool:
        return tensor == self._image

    def fills(self, tensor: str) -> bool:
        return tensor == self._image

    def _shifted(self, image: jax.Array, index: int, tap: int) -> jax.Array:
        """For each pixel of the other image, the one of this that the tap pairs it with."""
        axis = self.outer.axes[index]
        start = tap * axis.dilation - axis.low
        if self._image == "y":
            return padded(image, 1 + index, start, axis.size)
        covered = padded(image, 1 + index, -start, (axis.out - 1) * axis.stride + 1)
        return lax.slice_in_dim(covered, 0, None, axis.stride, 1 + index)

    @property
    def _image(self) -> str:
        return "xy"[self.number & 1]

    @cached_property
    def _unfolded(self) -> list[int]:
        return [index for index in range(len(self.outer.axes)) if self.number & 2 << index]

    @property
    def _taps(self) -> int:
        return prod(self.outer.axes[index].taps for index in self._unfolded)
