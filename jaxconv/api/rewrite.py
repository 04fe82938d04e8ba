"""Rewrites any lax convolution as one channels-last pass, so that no kernel knows of layouts or lhs dilation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.api import options
from jaxconv.api.arguments import Call
from jaxconv.api.limits import check_limits
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.folding import swap_filter
from jaxconv.ops.primitives import bind, bind_with_vjp
from jaxconv.problem import Axis, Pass


def convolve(lhs: jax.Array, rhs: jax.Array, call: Call, *, forward_mode: bool) -> jax.Array:
    check_limits(lhs, rhs, call)
    # Under vmap, JAX would turn a custom_vjp's gradient of a shared filter into one gradient for each element and a
    # sum. The primitives run the same kernels, and fold that sum into the pass. Either way the values are right.
    mapped = hasattr(lhs, "batch_dim") or hasattr(rhs, "batch_dim")
    bare = forward_mode or mapped or not jnp.issubdtype(lhs.dtype, jnp.inexact)
    run = partial(_channels_last, call=call, bare=bare)
    if call.out.sharding.mesh.explicit_axes:
        run = jax.sharding.auto_axes(run, out_sharding=call.out.sharding)
    return run(*(_vary(jnp.asarray(operand), call) for operand in (lhs, rhs)))


def _vary(operand: jax.Array, call: Call) -> jax.Array:
    """Inside shard_map, both operands must vary over the mesh axes that the result does."""
    missing = call.out.mat.varying - jax.typeof(operand).mat.varying
    return lax.pcast(operand, tuple(sorted(missing)), to="varying") if missing else operand


def _channels_last(lhs: jax.Array, rhs: jax.Array, *, call: Call, bare: bool) -> jax.Array:
    if 0 in (*lhs.shape, *rhs.shape, *call.out.shape):
        return jnp.zeros_like(lhs, call.out.dtype, call.out.shape)
    lhs_spec, rhs_spec, out_spec = call.dimension_numbers
    x = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    w = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    groups = call.feature_group_count * call.batch_group_count
    if call.batch_group_count > 1:
        # Each group reads its own part of the batch, so those parts become groups of channels.
        parts = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
        x = parts.reshape(*parts.shape[:-2], -1)

    axes = tuple(
        Axis(x.shape[1 + i], w.shape[i], call.window_strides[i], call.rhs_dilation[i], *call.padding[i])
        for i in range(x.ndim - 2)
    )
    kind, strides = Pass.FORWARD, [1] * len(axes)
    if any(step != 1 for step in call.lhs_dilation):
        kind, strides = Pass.BACKWARD_DATA, list(call.window_strides)
        axes = tuple(map(_transposed, axes, call.lhs_dilation))
        w = lax.rev(swap_filter(w, groups), range(len(axes)))

    convolution = Convolution(axes, groups, call.precision, options.current())
    y = (bind if bare else bind_with_vjp)(kind, convolution, call.out.dtype, x, w)
    if any(stride != 1 for stride in strides):
        y = lax.slice(y, [0] * y.ndim, y.shape, [1, *strides, 1])
    return y.transpose(np.argsort([out_spec[0], *out_spec[2:], out_spec[1]]))


def _transposed(axis: Axis, lhs_dilation: int) -> Axis:
    """The strided axis whose backward-data pass is `axis` with a dilated input, at stride 1."""
    size = (axis.size - 1) * lhs_dilation + 1 + axis.low + axis.high - axis.reach
    return Axis(size, axis.taps, lhs_dilation, axis.dilation, axis.reach - axis.low, axis.reach - axis.high)
