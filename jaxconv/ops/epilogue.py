"""The epilogue in plain JAX, and its derivative. Each function takes one mapped element."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxconv.problem import Activation, Epilogue

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    Activation.IDENTITY: lambda z: z,
    Activation.RELU: jax.nn.relu,
    # Only a negative sum may give -0, because the derivative is read from the result's sign.
    Activation.LEAKY_RELU: lambda z: jnp.where(z < 0, 0.01 * z, abs(z)),
    Activation.GELU: lambda z: z * jax.nn.sigmoid(_gelu_argument(jnp.clip(z, -30, 30))),
    Activation.SILU: jax.nn.silu,
}
# The results of these do not tell their derivatives.
NEED_THEIR_SUM = (Activation.GELU, Activation.SILU)


class Addends(NamedTuple):
    bias: Any = None
    residual: Any = None


class Outputs(NamedTuple):
    """`kept` is the activation's argument. `statistics` has a row for the mean and one for the variance."""

    result: Any
    kept: Any = None
    statistics: Any = None


def _gelu_argument(z: jax.Array) -> jax.Array:
    """jax.nn.gelu takes 1 + tanh of half of this, which cancels for negative z."""
    return (8 / math.pi) ** 0.5 * z * (1 + 0.044715 * z * z)


def wide(*dtypes: DTypeLike) -> jnp.dtype:
    """The type in which values of these types are summed."""
    return jnp.dtype(jnp.float64 if jnp.float64 in dtypes else jnp.float32)


def kept_rounded(values: jax.Array) -> jax.Array:
    """The same values. Otherwise XLA drops a rounding that a widening follows, and stores the wide ones."""
    return jax.lax.reduce_precision(values, jnp.finfo(wide(values.dtype)).nexp, jnp.finfo(values.dtype).nmant)


def finish(epilogue: Epilogue, out_dtype: DTypeLike, sums: jax.Array, addends: Addends) -> Outputs:
    """`sums` has the wide type, so that the result is rounded once."""
    for addend in jax.tree.leaves(addends):
        sums += jnp.broadcast_to(addend.astype(sums.dtype), sums.shape)
    result = ACTIVATIONS[epilogue.activation](sums).astype(out_dtype)
    # Without the barrier, XLA may skip the rounding on the way to the statistics.
    stored, pixels = jax.lax.optimization_barrier(result).astype(sums.dtype), tuple(range(result.ndim - 1))
    return Outputs(
        result,
        sums.astype(out_dtype) if epilogue.keeps_sum else None,
        jnp.stack([stored.mean(pixels), stored.var(pixels)]) if epilogue.statistics else None,
    )


def needed_for_tangents(epilogue: Epilogue, outputs: Outputs) -> Outputs:
    has_sign = epilogue.activation in (Activation.RELU, Activation.LEAKY_RELU)
    return outputs if has_sign or epilogue.statistics else outputs._replace(result=None)


def tangents(epilogue: Epilogue, outputs: Outputs, sums: jax.Array, addends: Addends) -> Outputs:
    """The tangents of the outputs, from those of the sums and of the addends. Its transpose is the backward pass."""
    dtype = sums.dtype
    for addend in jax.tree.leaves(addends):
        # A bias is broadcast in the wide type, so that its gradient is summed in it.
        sums += jnp.broadcast_to(addend if addend.ndim > 1 else addend.astype(wide(dtype)), sums.shape).astype(dtype)
    if addends.bias is not None:
        sums = kept_rounded(sums)  # Transposed, it feeds both the bias's sum and the two passes.

    result = sums
    if epilogue.activation is Activation.RELU:
        result = jnp.where(outputs.result > 0, sums, 0)
    elif epilogue.activation is Activation.LEAKY_RELU:
        result = (sums.astype(wide(dtype)) * jnp.where(jnp.signbit(outputs.result), 0.01, 1)).astype(dtype)
    elif epilogue.activation in NEED_THEIR_SUM:
        kept = outputs.kept.astype(wide(dtype))
        slope = jax.jvp(ACTIVATIONS[epilogue.activation], (kept,), (jnp.ones_like(kept),))[1]
        result = (sums.astype(slope.dtype) * slope).astype(dtype)

    statistics = None
    if epilogue.statistics:
        change, pixels = result.astype(outputs.statistics.dtype), tuple(range(result.ndim - 1))
        distance = outputs.result.astype(change.dtype) - jnp.broadcast_to(outputs.statistics[0], change.shape)
        statistics = jnp.stack([change.mean(pixels), 2 * (distance * change).mean(pixels)])
    return Outputs(result, sums if epilogue.keeps_sum else None, statistics)


def merge_statistics(statistics: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Those of a whole batch, from those of its equal parts along `axes`."""
    means, variances = jnp.unstack(statistics, axis=-2)
    return jnp.stack([means.mean(axes), variances.mean(axes) + means.var(axes)], -2)
