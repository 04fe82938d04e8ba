"""Tells where the elements of a value lie in the result of a pass, [*instances, batch, *sizes, channels].

Such a *frame* is a view of that result. It lacks the factors along which the value does not vary, so it also describes
what was broadcast, and what is left after a sum.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv.fusion.indexing.views import Factor, IrregularError, Step, View, step_of
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of
from jaxconv.fusion.jaxprs.primitives import name_of

_MOST_ADDITIONS = 16


def renaming(equation: JaxprEqn) -> Step | None:
    """It is None unless the equation only renames elements, and keeps their direction.

    On a mesh with explicit axes, our passes have a `reshard` on both sides, which changes only the type of the axes.
    """
    if (name := equation.primitive.name) == "reshard" and name_of(equation) and is_viewable(equation.invars[0]):
        old, new = (type_of(atom).sharding.mesh for atom in (*equation.invars, *equation.outvars))
        return Step(lambda view: view, lambda view: view) if old != new else None
    return None if name == "rev" else step_of(equation)


def of_operand(frame: View, equation: JaxprEqn, index: int = 0) -> View:
    """From the frame of the result of a renaming, a broadcast or a pointwise equation. May raise IrregularError."""
    if step := renaming(equation):
        return step.back(frame)
    shape = shape_of(equation.invars[index])
    places = equation.params.get("broadcast_dimensions", range(len(shape)))
    axes = tuple([frame.axes[at] * (size > 1) for at, size in zip(places, shape, strict=True)])
    return frame if axes == frame.axes else frame.with_axes(axes)


def summed(frame: View, axes: Sequence[int]) -> View:
    return frame.with_axes(tuple(factors for axis, factors in enumerate(frame.axes) if axis not in axes))


def whole_axis(frame: View, axis: int) -> int:
    """The axis of the space that this one of the value is. Raises IrregularError if it is none."""
    match frame.axes[axis]:
        case (factor,) if factor.size == frame.base_shape[factor.axis]:
            return factor.axis
    raise IrregularError


def resized(frame: View, shape: Sequence[int]) -> View:
    """For a value of this shape, in a space that differs as much. Each axis that changes must be a whole one."""
    base, axes = [*frame.base_shape], [*frame.axes]
    for axis, size in (each for each in enumerate(shape) if each[1] != frame.shape[each[0]]):
        base[place := whole_axis(frame, axis)] = size
        axes[axis] = (Factor(place, 1, size),) * (size > 1)
    return replace(frame, base_shape=tuple(base), axes=tuple(axes))


def narrowed(frame: View, axis: int, size: int) -> View:
    return resized(frame, (*frame.shape[:axis], size, *frame.shape[axis + 1 :]))


def varying(frame: View) -> set[int]:
    """The axes of the pass's result along which the value varies."""
    return {factor.axis for factor in frame.factors}


def is_full(frame: View) -> bool:
    return prod(frame.shape) == prod(frame.base_shape)


def are_alike(first: View, second: View) -> bool:
    return (first.base_shape, first.factors) == (second.base_shape, second.factors)


def spread(frame: View, axes: Sequence[int], value: jax.Array) -> jax.Array:
    """The value with these axes of the pass's result, repeated where it does not vary."""
    sizes, places = _pieces(frame, axes)
    value = lax.transpose(lax.reshape(value, [sizes[place] for place in places]), np.argsort(places))
    return lax.reshape(lax.broadcast_in_dim(value, sizes, sorted(places)), [frame.base_shape[axis] for axis in axes])


def gathered(frame: View, axes: Sequence[int], array: jax.Array) -> jax.Array:
    """The transpose of `spread`: it sums where the value does not vary."""
    sizes, places = _pieces(frame, axes)
    array = lax.reshape(array, sizes)
    if others := [place for place in range(len(sizes)) if place not in places]:
        array = _summed(array, others)
    return lax.reshape(lax.transpose(array, np.argsort(np.argsort(places))), frame.shape)


def _summed(array: jax.Array, axes: Sequence[int]) -> jax.Array:
    """XLA gives any reduction a kernel of its own, but takes a few additions into the work that follows them.

    On a CPU they would be wrong. There XLA keeps a reshape that has many readers out of their loop, and then lets the
    loop write over the array that it is still reading through that reshape.
    """
    if prod(array.shape[axis] for axis in axes) > _MOST_ADDITIONS:
        return lax.reduce_sum(array, axes)
    return lax.platform_dependent(array, cuda=partial(_added, axes=axes), default=partial(lax.reduce_sum, axes=axes))


def _added(array: jax.Array, axes: Sequence[int]) -> jax.Array:
    for axis in reversed(axes):
        array = reduce(lax.add, jnp.unstack(array, axis=axis))
    return array


def _pieces(frame: View, axes: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes into which the frame's factors cut these axes, and the place of each factor among them."""
    pieces = []
    for axis in axes:
        above = frame.base_shape[axis]
        for factor in sorted((each for each in frame.factors if each.axis == axis), key=lambda each: -each.step):
            extent = factor.step * factor.size
            pieces += [Factor(axis, extent, above // extent), factor]
            above = factor.step
        pieces.append(Factor(axis, 1, above))
    pieces = [piece for piece in pieces if piece.size > 1]
    return [piece.size for piece in pieces], [*map(pieces.index, frame.factors)]
