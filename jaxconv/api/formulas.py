"""What `fused_conv` and our Flax layers compute, in plain JAX."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import pi, prod, sqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.fusion.layers.halves import recomputing
from jaxconv.ops.signbit import signbit
from jaxconv.ops.widths import wide

Function = Callable[[jax.Array], jax.Array]

_LEAKY_SLOPE = 0.01


def _gelu(z: jax.Array, gate_at: Function = lambda z: z) -> jax.Array:
    """jax.nn.gelu's 1 + tanh would cancel for negative z."""
    at = gate_at(z)
    return z * lax.logistic(at * (at * at * (sqrt(8 / pi) * 0.044715) + sqrt(8 / pi)))


# Only a negative sum may give -0 in leaky ReLU, because its derivative is read from the result's sign.
_VALUES: dict[Any, Function] = {
    "relu": lambda z: lax.max(z, np.zeros((), z.dtype)),
    "leaky_relu": lambda z: lax.select(z < 0, _LEAKY_SLOPE * z, abs(z)),
    "gelu": _gelu,
    "silu": lambda z: z * lax.logistic(z),
}
# With the derivatives that jax.nn gives them. GELU's gate is 0 or 1 long before 30, where its slope would be 0 * inf.
ACTIVATIONS: dict[str | None, Function] = {
    **_VALUES,
    None: lambda z: z,
    "relu": jax.nn.relu,
    "gelu": partial(_gelu, gate_at=lambda z: jnp.clip(z, -30, 30)),
}
NAMES = tuple(_VALUES)


class Addends(NamedTuple):
    bias: Any = None
    residual: Any = None


class Outputs(NamedTuple):
    result: Any
    mean: Any = None
    variance: Any = None


class Ending(NamedTuple):
    """What follows a layer's wide sums."""

    activation: str | None
    dtype: np.dtype
    statistics: bool

    def of(self, sums: jax.Array, addends: Sequence[jax.Array]) -> list[jax.Array]:
        # Cast after its broadcast, an addend takes no kernel of its own. But its gradient's terms then have its type.
        held = (each if each.dtype == self.dtype else each.astype(sums.dtype) for each in addends)
        z = sum((jnp.broadcast_to(each, sums.shape).astype(sums.dtype) for each in held), sums)
        y = _activated(self.activation, self.dtype)(z)
        return [y, *_moments(_kept_rounded(y).astype(sums.dtype))] if self.statistics else [y]


def normalised(activation: str | None, y: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    """`activation((y - mean) * factor + offset + residual)`. `rest` is those three vectors, and any residual."""
    mean, factor, offset = rest[:3]
    centre = lax.stop_gradient(mean)  # With it, the gradient takes two sums over the image, and not three.
    vectors = centre, factor, offset - (mean - centre) * factor
    centre, factor, offset = (jnp.broadcast_to(each, y.shape) for each in vectors)
    z = (y.astype(mean.dtype) - centre) * factor + offset
    if rest[3:]:  # It is added in the narrow type. Otherwise XLA skips its rounding, and keeps it in the wide one.
        z = _kept_rounded(z.astype(y.dtype) + rest[3].astype(y.dtype))
    return [(relu(z) if activation == "relu" else ACTIVATIONS[activation](z.astype(mean.dtype))).astype(y.dtype)]


@jax.custom_jvp
def relu(z: jax.Array) -> jax.Array:
    """Its derivative reads the result, which after a residual is less to read than the terms of its sum."""
    return _VALUES["relu"](z)


relu.defjvps(lambda change, result, _: jnp.where(result > 0, change, 0))


@cache
def _activated(activation: str | None, dtype: np.dtype) -> Function:
    """Rounds once. Its derivative reads the result where that tells it, and otherwise the rounded argument."""

    def function(z: jax.Array) -> jax.Array:
        return (_VALUES[activation](z) if activation else z).astype(dtype)

    def tangent(saved: jax.Array, change: jax.Array) -> jax.Array:
        change = _kept_rounded(change.astype(dtype))  # Transposed, it feeds both the bias's sum and the two passes.
        if activation == "relu":
            return jnp.where(saved > 0, change, 0)
        at = saved.astype(wide(dtype))
        if activation == "leaky_relu":
            slope = jnp.where(signbit(saved), _LEAKY_SLOPE, jnp.ones_like(at))
        else:
            slope = jax.jvp(ACTIVATIONS[activation], (at,), (jnp.ones_like(at),))[1]
        return (change.astype(at.dtype) * slope).astype(dtype)

    def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        result = custom(*primals)
        saved = result if activation in ("relu", "leaky_relu") else primals[0].astype(dtype)
        return result, recomputing(tangent)(saved, *tangents)

    if not activation:
        return function
    function.__name__ = activation
    custom: Any = jax.custom_jvp(function)
    custom.defjvp(rule)
    return custom


def _moments(y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Terms are halved first, so that no sum overflows. With a constant centre, the gradient takes no further sum."""
    count = prod(y.shape[:-1])
    scale = 0.5 ** count.bit_length() if isinstance(count, int) else 1

    def mean_of(terms: jax.Array) -> jax.Array:
        return (terms * scale).sum(tuple(range(y.ndim - 1))) / lax.convert_element_type(count * scale, y.dtype)

    centre = lax.stop_gradient(mean := mean_of(y))
    return mean, mean_of(lax.square(y - jnp.broadcast_to(centre, y.shape))) - lax.square(mean - centre)


def _kept_rounded(values: jax.Array) -> jax.Array:
    """The same values. Otherwise XLA drops a rounding that a widening follows, and stores the wide ones."""
    return lax.reduce_precision(values, jnp.finfo(wide(values.dtype)).nexp, jnp.finfo(values.dtype).nmant)
