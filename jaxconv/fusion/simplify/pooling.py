"""Writes the gradient of max and min pooling as a gather.

XLA scatters it, with an index of 32 bits for each axis, into an array of zeros, and adds in no fixed order. Here each
window notes its choice in one byte, and each pixel asks the windows that cover it. Ties go to the first, as in lax.
"""

from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv.fusion.jaxprs.atoms import is_viewable, type_of
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.fusion.jaxprs.splicing import calling
from jaxconv.internals import placement
from jaxconv.kernels.geometry import ceil_div
from jaxconv.ops.epilogue import wide
from jaxconv.problem import FLOATS

_MOST_TAPS, _MOST_WINDOWS = 127, 9  # In a window, and over one pixel.


class _Axis(NamedTuple):
    taps: int
    stride: int
    low: int
    high: int

    @property
    def windows(self) -> int:
        return ceil_div(self.taps, self.stride)


def gathering(equation: JaxprEqn) -> JaxprEqn:
    """Any other equation is returned as it is."""
    if name_of(equation) != "select_and_scatter_add" or not all(map(is_viewable, equation.invars)):
        return equation
    given, aval = equation.params, type_of(equation.outvars[0])
    steps = zip(given["window_dimensions"], given["window_strides"], given["padding"], strict=True)
    axes = tuple(_Axis(*map(int, (taps, stride, *padding))) for taps, stride, padding in steps)
    is_small = prod(axis.taps for axis in axes) <= _MOST_TAPS and prod(axis.windows for axis in axes) <= _MOST_WINDOWS
    is_whole = all(name is None or axis == (1, 1, 0, 0) for name, axis in zip(aval.sharding.spec, axes, strict=True))
    is_plain = aval.dtype.name in FLOATS and min(map(min, axes)) >= 0 and not any(placement(equation))
    if not (is_small and is_whole and is_plain):
        return equation
    settings = axes, given["select_prim"] is lax.ge_p
    (call,) = calling(equation, pooling_gradient, settings, equation.invars)
    return call.replace(outvars=equation.outvars)


def pooling_gradient(settings: tuple[tuple[_Axis, ...], bool], cotangent: jax.Array, operand: jax.Array) -> jax.Array:
    axes, is_maximum = settings
    chosen = lax.optimization_barrier(_choices(axes, is_maximum, lax.stop_gradient(operand)))
    counts = [ceil_div(axis.low + size, axis.stride) for axis, size in zip(axes, operand.shape, strict=True)]

    def covering(array: jax.Array, backs: tuple[int, ...], fill: int) -> jax.Array:
        """For each pixel, what its window has that is so many windows ahead of its last."""
        widths = [(back, count - size - back, 0) for back, count, size in zip(backs, counts, array.shape, strict=True)]
        array = lax.pad(array, np.asarray(fill, array.dtype), widths)
        for index, axis in enumerate(axes):
            array = jnp.repeat(array, axis.stride, index) if axis.stride > 1 else array
        starts = [axis.low for axis in axes]
        return lax.slice(array, starts, np.add(starts, operand.shape).tolist())

    positions = [_positions(operand.shape, index) + np.int32(axis.low) for index, axis in enumerate(axes)]
    total = None
    for backs in np.ndindex(*(axis.windows for axis in axes)):
        is_chosen = covering(chosen, backs, -1) == _codes(axes, positions)
        for axis, back, position in zip(axes, backs, positions, strict=True):
            if (reach := axis.taps - back * axis.stride) < axis.stride:
                is_chosen &= lax.rem(position, np.int32(axis.stride)) < reach
        term = jnp.where(is_chosen, covering(cotangent, backs, 0), 0).astype(wide(cotangent.dtype))
        total = term if total is None else total + term
    return lax.convert_element_type(total, cotangent.dtype)  # type: ignore[arg-type]


def _choices(axes: tuple[_Axis, ...], is_maximum: bool, operand: jax.Array) -> jax.Array:
    """The code of each window's extreme. As in lax, the padding can be chosen too."""
    worst = np.asarray(-np.inf if is_maximum else np.inf, operand.dtype)
    padded = lax.pad(operand, worst, [(axis.low, axis.high, 0) for axis in axes])
    codes = _codes(axes, [_positions(padded.shape, index) for index in range(len(axes))])

    def better(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        stays = (first[1] >= 0) & (first[0] >= second[0] if is_maximum else first[0] <= second[0])
        return lax.select(stays, first[0], second[0]), lax.select(stays, first[1], second[1])

    windows = [axis.taps for axis in axes], [axis.stride for axis in axes]
    return lax.reduce_window((padded, jnp.zeros_like(padded, "int8") + codes), (worst, np.int8(-1)), better, *windows)[
        1
    ]


def _positions(shape: tuple[int, ...], index: int) -> jax.Array:
    return lax.broadcasted_iota("int32", [size if axis == index else 1 for axis, size in enumerate(shape)], index)


def _codes(axes: tuple[_Axis, ...], positions: list[jax.Array]) -> jax.Array:
    """A number for each pixel, which no other in the same window has."""
    code = jnp.zeros((1,) * len(axes), "int32")
    for axis, position in zip(axes, positions, strict=True):
        code = code * axis.taps + lax.rem(position, np.int32(axis.taps)) if axis.taps > 1 else code
    return code.astype("int8")
