"""What all ways to rewrite a pass have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.problem import Axis, Problem


@dataclass(frozen=True)
class Way(ABC):
    """A linear map of each of x, w and y, such that <conv(x, w), y> is the same in the `outer` and the `inner` problem.

    So any pass of the outer problem is that of the inner one on the mapped operands, followed by the transpose of its
    result's map. `number` is the way's one free choice.
    """

    outer: Problem
    number: int
    copy_factor: ClassVar[float] = 1.3  # XLA's copies of odd rows take so much longer than their bytes.
    moves_rows: ClassVar[bool] = False  # Whether a group's features in w stay side by side, however many they are.

    @staticmethod
    @abstractmethod
    def numbers(outer: Problem) -> Iterator[int]:
        """The choices that are legal and may gain. A tuning file can name any that a release has offered."""

    @property
    @abstractmethod
    def inner(self) -> Problem: ...

    @property
    @abstractmethod
    def words(self) -> str:
        """For `explain`."""

    @abstractmethod
    def mapped(self, tensor: str, array: jax.Array) -> jax.Array:
        """One instance of a tensor, in any shape that has the elements in the inner problem's order."""

    def keeps(self, tensor: str) -> bool:
        """Whether the map moves no byte."""
        return self.inner.elements(tensor) == self.outer.elements(tensor)

    def repeats(self, tensor: str) -> bool:
        """Whether the map repeats elements, so that its transpose adds."""
        return False

    def fills(self, tensor: str) -> bool:
        """Whether the map adds zeros that meet values of the other operand, and so could spread a NaN."""
        return False


def with_axes(problem: Problem, axes: Sequence[Axis]) -> Problem:
    """Leaves out those of a single pixel, which would only narrow TMA's ranges and hide the last real axis."""
    kept = [axis for axis in axes if (axis.size, axis.taps, axis.out, axis.low) != (1, 1, 1, 0)]
    return replace(problem, axes=tuple(kept) or (Axis(1, 1),))


def padded(array: jax.Array, axis: int, low: int, size: int) -> jax.Array:
    """With `low` zeros ahead along an axis, and then as many behind as give that size. Either count can be negative."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (low, size - low - array.shape[axis], 0)
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def banded(w: jax.Array, axis: int, pixels: int, outputs: int, stride: int, start: int) -> jax.Array:
    """Turns an axis of taps into two, `outputs` by `pixels`. Output i has the taps from pixel start + i * stride on.

    Rows that are laid end to end and then cut shorter each move on by the difference. That takes no gather, whose
    transpose would add in no fixed order.
    """
    ahead = (outputs - 1) * stride
    row, before, after = ahead + pixels, w.shape[:axis], w.shape[axis + 1 :]
    one = jnp.expand_dims(padded(w, axis, ahead + start, row + stride), axis)
    rows = jnp.broadcast_to(one, (*before, outputs, row + stride, *after)).reshape(*before, -1, *after)
    moved = lax.slice_in_dim(rows, 0, outputs * row, axis=axis).reshape(*before, outputs, row, *after)
    return lax.slice_in_dim(moved, ahead, row, axis=axis + 1)
