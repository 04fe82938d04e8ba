"""Max and min pooling and their gradient in plain JAX. They take a window for every axis.

XLA would scatter the gradient, with an index of 32 bits for each axis, into an array of zeros, and add in no fixed
order. Here each window notes its choice in one byte, and each pixel asks the windows that cover it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.addressing import Pooling, Window
from jaxconv.ops.fills import Fill, taken
from jaxconv.ops.widths import wide


def pooled(pooling: Pooling, values: jax.Array) -> jax.Array:
    """As in lax, the padding can be chosen too."""
    windows, is_largest = pooling.windows, pooling.pick.is_largest
    worst = np.asarray(-np.inf if is_largest else np.inf, values.dtype)
    if pooling.pick.is_choice:  # XLA must not drop a rounding that makes a tie.
        values = lax.optimization_barrier(lax.stop_gradient(values))
    widths = []
    for axis, (each, size) in enumerate(zip(windows, values.shape, strict=True)):
        if fill := Fill(each.before, each.after):
            values = taken(values, axis, fill.runs(size))
        widths.append((each.low - len(fill.before), each.high(size) - len(fill.after), 0))
    padded = lax.pad(values, np.zeros_like(worst) if pooling.has_zeros else worst, widths)
    steps = [each.taps for each in windows], [each.stride for each in windows]
    if not pooling.pick.is_choice:
        if max(map(max, steps)) == 1:
            return padded
        return lax.reduce_window(padded, worst, lax.max if is_largest else lax.min, *steps)

    def better(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        stays = (first[1] >= 0) & (first[0] >= second[0] if is_largest else first[0] <= second[0])
        return lax.select(stays, first[0], second[0]), lax.select(stays, first[1], second[1])

    codes = _codes(windows, [_positions(padded.shape, index) for index in range(len(windows))])
    pairs = padded, jnp.zeros_like(padded, "int8") + codes
    return lax.optimization_barrier(lax.reduce_window(pairs, (worst, np.int8(-1)), better, *steps)[1])


def unpooled(settings: tuple[tuple[Window, ...], tuple[int, ...]], values: jax.Array, choices: jax.Array) -> jax.Array:
    """An array of the settings' shape, in which each pixel has the sum of the values of the windows that chose it."""
    windows, shape = settings
    counts = [-(-(each.low + size) // each.stride) for each, size in zip(windows, shape, strict=True)]

    def covering(array: jax.Array, backs: tuple[int, ...], fill: int) -> jax.Array:
        """For each pixel, what its window has that is so many windows ahead of its last."""
        widths = [(back, count - size - back, 0) for back, count, size in zip(backs, counts, array.shape, strict=True)]
        array = lax.pad(array, np.asarray(fill, array.dtype), widths)
        for index, each in enumerate(windows):
            array = jnp.repeat(array, each.stride, index) if each.stride > 1 else array
        starts = [each.low for each in windows]
        return lax.slice(array, starts, np.add(starts, shape).tolist())

    positions = [_positions(shape, index) + np.int32(each.low) for index, each in enumerate(windows)]
    terms = []
    for backs in np.ndindex(*(each.covers for each in windows)):
        is_chosen = covering(choices, backs, -1) == _codes(windows, positions)
        for each, back, position in zip(windows, backs, positions, strict=True):
            if (reach := each.taps - back * each.stride) < each.stride:
                is_chosen &= lax.rem(position, np.int32(each.stride)) < reach
        terms.append(jnp.where(is_chosen, covering(values, backs, 0), 0).astype(wide(values.dtype)))
    return lax.convert_element_type(sum(terms[1:], terms[0]), values.dtype)


def _positions(shape: tuple[int, ...], index: int) -> jax.Array:
    return lax.broadcasted_iota("int32", [size if axis == index else 1 for axis, size in enumerate(shape)], index)


def _codes(windows: Sequence[Window], positions: list[jax.Array]) -> jax.Array:
    """A number for each pixel, which no other in the same window has."""
    code = jnp.zeros((1,) * len(windows), "int32")
    for each, position in zip(windows, positions, strict=True):
        code = code * each.taps + lax.rem(position, np.int32(each.taps)) if each.taps > 1 else code
    return code.astype("int8")
