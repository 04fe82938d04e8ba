"""Padding that repeats pixels of the image, as circular, reflected and edge padding do.

It is made of slices, and its transpose of padded slices. A gather's transpose would add in no fixed order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.ops.widths import wide

ZERO = -1  # In the place of a pixel's index.


class Run(NamedTuple):
    """`count` indices from `start` on, which go up, go down or stay."""

    start: int
    count: int  # type: ignore[assignment]
    step: int

    @property
    def span(self) -> tuple[int, int]:
        last = self.start + (self.count - 1) * self.step
        return min(self.start, last), max(self.start, last) + 1


@dataclass(frozen=True)
class Fill:
    """The indices of the pixels that stand just before one axis of an image, and just after it. Further out is zero."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    @staticmethod
    def of(before: Iterable[int], after: Iterable[int]) -> "Fill":
        inwards = (tuple(dropwhile(ZERO.__eq__, map(int, side))) for side in (before, [*after][::-1]))
        return Fill(next(inwards), next(inwards)[::-1])

    @staticmethod
    def in_mode(mode: str, size: int, low: int, high: int) -> "Fill":
        """`mode` is one of `jnp.pad`'s."""
        if mode == "constant":
            return Fill()
        low, high = max(low, 0), max(high, 0)
        near = min(size, max(low, high) + 1)  # Of a long axis, only its ends matter.
        indices = np.pad(np.union1d(np.arange(near), np.arange(size - near, size)), (low, high), mode)  # type: ignore[call-overload]
        return Fill.of(indices[:low], indices[len(indices) - high :])

    def __bool__(self) -> bool:
        return bool(self.before or self.after)

    def source(self, position: int, size: int) -> int:
        """The index of the pixel at a position, which counts from the image's first."""
        if position < 0:
            return self.before[position] if -position <= len(self.before) else ZERO
        if position >= size:
            return self.after[position - size] if position - size < len(self.after) else ZERO
        return position

    def runs(self, size: int) -> tuple[Run, ...]:
        """Those of the filled axis."""
        return (*runs_of(self.before), Run(0, size, 1), *runs_of(self.after))


def runs_of(indices: Iterable[int]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for index in indices:
        if runs and (index == ZERO) == (runs[-1].start == ZERO):
            start, count, step = runs[-1]
            step = step if count > 1 else index - start
            if abs(step) <= 1 and index == start + count * step:
                runs[-1] = Run(start, count + 1, step)
                continue
        runs.append(Run(index, 1, 0))
    return tuple(runs)


def taken(array: jax.Array, axis: int, runs: Sequence[Run]) -> jax.Array:
    axis %= array.ndim

    def piece(run: Run) -> jax.Array:
        shape = (*array.shape[:axis], run.count, *array.shape[axis + 1 :])
        if run.start == ZERO:
            return jnp.zeros_like(array, shape=shape)
        part = lax.slice_in_dim(array, *run.span, axis=axis)
        return lax.rev(part, [axis]) if run.step < 0 else jnp.broadcast_to(part, shape)

    return lax.concatenate([*map(piece, runs)], axis)


def added(array: jax.Array, axis: int, runs: Sequence[Run], size: int) -> jax.Array:
    """The transpose of `taken`, for an axis of this size."""
    axis, terms = axis % array.ndim, []
    for run, part in zip(runs, lax.split(array, [run.count for run in runs], axis), strict=True):
        if run.start != ZERO:
            term = part.astype(wide(array.dtype))
            term = term.sum(axis, keepdims=True) if run.step == 0 else lax.rev(term, [axis] * (run.step < 0))
            widths = [(run.span[0], size - run.span[1]) if each == axis else (0, 0) for each in range(array.ndim)]
            terms.append(jnp.pad(term, widths))
    return sum(terms[1:], terms[0]).astype(array.dtype)


def filled(image: jax.Array, fills: Sequence[Fill]) -> jax.Array:
    """The image has its channels last."""
    for axis, fill in enumerate(fills, -len(fills) - 1):
        image = taken(image, axis, fill.runs(image.shape[axis])) if fill else image
    return image


def folded(image: jax.Array, fills: Sequence[Fill]) -> jax.Array:
    """The transpose of `filled`."""
    for axis, fill in enumerate(fills, -len(fills) - 1):
        size = image.shape[axis] - len(fill.before) - len(fill.after)
        image = added(image, axis, fill.runs(size), size) if fill else image
    return image
