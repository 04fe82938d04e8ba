"""The elementwise half of a batch norm, with a backward pass that XLA runs in two sweeps over the cotangent.

From the derivative that JAX would give, XLA makes three sweeps and an intermediate tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv.ops.layer import kept_rounded
from jaxconv.ops.widths import keeps_widths

Function = Callable[[jax.Array], jax.Array]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def normalise(activation: Function, y: jax.Array, *rest: jax.Array) -> jax.Array:
    """`activation((y - mean) * factor + offset + residual)`. `rest` is those three vectors, and any residual."""
    return activation(_sum(y, *rest)).astype(y.dtype)


def _sum(y: jax.Array, mean: jax.Array, factor: jax.Array, offset: jax.Array, *residual: jax.Array) -> jax.Array:
    """The residual is added in the narrow type. Otherwise XLA skips its rounding, and keeps it in the wide one."""
    z = _distance(y, mean) * jnp.broadcast_to(factor, y.shape) + jnp.broadcast_to(offset, y.shape)
    return z.astype(y.dtype) + residual[0].astype(y.dtype) if residual else z


def _distance(y: jax.Array, mean: jax.Array) -> jax.Array:
    return y.astype(mean.dtype) - jnp.broadcast_to(mean, y.shape)


@keeps_widths
def _forward(activation: Function, y: jax.Array, *rest: jax.Array) -> tuple[jax.Array, Any]:
    """After a residual, ReLU's result is less to read than the terms of its sum."""
    result = activation(_sum(y, *rest)).astype(y.dtype)
    return result, (y, rest, result if activation is jax.nn.relu and rest[3:] else None)


@keeps_widths
def _backward(activation: Function, saved: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    y, (mean, factor, offset, *residual), result = saved
    z = _sum(y, mean, factor, offset, *residual) if result is None else result
    z, cotangent = z.astype(mean.dtype), cotangent.astype(mean.dtype)
    # XLA would store a comparison's mask from the forward pass on, where it computes a sign again.
    gradient = (
        cotangent * jnp.sign(jnp.maximum(z, 0))
        if activation is jax.nn.relu
        else jax.vjp(activation, z)[1](cotangent)[0]
    )
    if residual:  # Then the gradient goes to memory, and should do so in the narrow type.
        gradient = kept_rounded(gradient.astype(y.dtype)).astype(mean.dtype)
    total, moment = (each.sum(tuple(range(y.ndim - 1))) for each in (gradient, gradient * _distance(y, mean)))
    scaled = (gradient * jnp.broadcast_to(factor, y.shape)).astype(y.dtype)
    return scaled, -factor * total, moment, total, *(gradient.astype(each.dtype) for each in residual)


normalise.defvjp(_forward, _backward)
