"""Rewrites any lax convolution as one channels-last pass, so that no kernel knows of layouts or lhs dilation."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.api import options
from jaxconv.api.arguments import Call
from jaxconv.api.limits import check_limits
from jaxconv.api.policies import saveable
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.folding import swap_filter
from jaxconv.ops.primitives import bind, bind_with_vjp
from jaxconv.problem import Axis, Pass


def convolve(
    lhs: jax.Array, rhs: jax.Array, call: Call, *, forward_mode: bool, may_be_gradient: bool = False
) -> jax.Array:
    """Only a call that differentiation may have written can run as a weight gradient, which spreads a NaN further."""
    check_limits(lhs, rhs, call)
    bare = forward_mode or is_mapped(lhs, rhs) or not jnp.issubdtype(lhs.dtype, jnp.inexact)
    read = _weight_gradient if may_be_gradient and _is_weight_gradient(lhs, rhs, call) else _channels_last
    run = partial(read, call=call, bind=bind if bare else bind_with_vjp)
    return saveable(on_mesh(run, (lhs, rhs), call.out.sharding))


def is_mapped(*operands: Any) -> bool:
    """Under vmap, JAX would turn a custom_vjp's gradient of a shared filter into one for each element and a sum.

    The bare primitives run the same kernels, and fold that sum into the pass. Either way the values are right.
    """
    return any(hasattr(operand, "batch_dim") for operand in operands)


def on_mesh(run: Callable[..., Any], operands: Sequence[Any], out_sharding: Any) -> Any:
    """Leaves a mesh's explicit axes to the partitioner. In shard_map, all operands get the same varying axes."""
    arrays = [jnp.asarray(operand) for operand in operands]
    varying = frozenset().union(*(jax.typeof(array).mat.varying for array in arrays))

    def varied(array: jax.Array) -> jax.Array:
        missing = varying - jax.typeof(array).mat.varying
        return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array

    if explicit := jax.tree.leaves(out_sharding)[0].mesh.explicit_axes:
        # Under vmap, JAX cannot reshard the gradient of an array that is on no mesh. A product puts it on this one.
        arrays = [each * jnp.ones((), each.dtype) if jax.typeof(each).sharding.mesh.empty else each for each in arrays]
        run = jax.sharding.auto_axes(run, axes=explicit, out_sharding=out_sharding)
    return run(*map(varied, arrays))


def as_pass(x: jax.Array, w: jax.Array, call: Call) -> tuple[Pass, Convolution, jax.Array]:
    """The pass of channels-last operands, and its filter. With lhs dilation it leaves out the stride."""
    groups = call.feature_group_count * call.batch_group_count
    axes = tuple(
        Axis(x.shape[1 + i], w.shape[i], call.window_strides[i], call.rhs_dilation[i], *call.padding[i])
        for i in range(x.ndim - 2)
    )
    kind = Pass.FORWARD
    if _dilates(call.lhs_dilation):
        kind, axes = Pass.BACKWARD_DATA, tuple(map(_transposed, axes, call.lhs_dilation))
        w = _transposed_filter(w, groups)
    return kind, Convolution(axes, groups, _precision(call), options.current()), w


def needs_slicing(call: Call) -> bool:
    return _dilates(call.lhs_dilation) and _dilates(call.window_strides)


def _channels_last(lhs: jax.Array, rhs: jax.Array, *, call: Call, bind: Callable[..., jax.Array]) -> jax.Array:
    if 0 in (*lhs.shape, *rhs.shape, *call.out.shape):
        return jnp.zeros_like(lhs, call.out.dtype, call.out.shape)
    lhs_spec, rhs_spec, out_spec = call.dimension_numbers
    x = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    if call.batch_group_count > 1:
        # Each group reads its own part of the batch, so those parts become groups of channels.
        parts = jnp.moveaxis(x.reshape(call.batch_group_count, -1, *x.shape[1:]), 0, -2)
        x = parts.reshape(*parts.shape[:-2], -1)

    kind, convolution, w = as_pass(x, rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0]), call)
    y = bind(kind, convolution, call.out.dtype, x, w)
    if needs_slicing(call):
        y = lax.slice(y, [0] * y.ndim, y.shape, [1, *call.window_strides, 1])
    return y.transpose(np.argsort([out_spec[0], *out_spec[2:], out_spec[1]]))


def _is_weight_gradient(lhs: jax.Array, rhs: jax.Array, call: Call) -> bool:
    """lax writes one as a convolution of two images, x and the cotangent, whose batches are the summed channels."""
    lhs_spec, rhs_spec, out_spec = call.dimension_numbers
    taps, outputs = prod(rhs.shape[i] for i in rhs_spec[2:]), prod(call.out.shape[i] for i in out_spec[2:])
    is_comparable = isinstance(taps, int) and isinstance(outputs, int) and jnp.issubdtype(rhs.dtype, jnp.floating)
    has_one_stride = not (_dilates(call.lhs_dilation) and _dilates(call.rhs_dilation))
    return (
        rhs_spec[1] == lhs_spec[1] < lhs_spec[0]
        and 0 not in (*lhs.shape, *rhs.shape, *call.out.shape)
        and call.feature_group_count == 1
        and has_one_stride
        and is_comparable
        and taps >= outputs
    )


def _weight_gradient(lhs: jax.Array, rhs: jax.Array, *, call: Call, bind: Callable[..., jax.Array]) -> jax.Array:
    """Each of the call's outputs is a tap. In the gradient of a transposed layer, the two images change places."""
    lhs_spec, rhs_spec, out_spec = call.dimension_numbers
    x, y = (image.transpose(spec[1], *spec[2:], spec[0]) for image, spec in ((lhs, lhs_spec), (rhs, rhs_spec)))
    is_transposed, axes = _dilates(call.lhs_dilation), []
    x, y, strides = (y, x, call.lhs_dilation) if is_transposed else (x, y, call.rhs_dilation)
    for i, (stride, dilation, (low, _)) in enumerate(zip(strides, call.window_strides, call.padding, strict=True)):
        size, taps = x.shape[1 + i], call.out.shape[out_spec[2 + i]]
        reach = (taps - 1) * dilation
        low = reach - low if is_transposed else low
        axes.append(Axis(size, taps, stride, dilation, low, (y.shape[1 + i] - 1) * stride + reach + 1 - size - low))
    convolution = Convolution(tuple(axes), call.batch_group_count, _precision(call), options.current())
    w = bind(Pass.BACKWARD_WEIGHT, convolution, call.out.dtype, x, y)
    w = _transposed_filter(w, call.batch_group_count) if is_transposed else w
    return w.transpose(np.argsort([*out_spec[2:], *out_spec[:2]]))


def _precision(call: Call) -> Any:
    """People set this variable to rule TF32 out, since cuDNN and cuBLAS honour it."""
    return (lax.Precision.HIGHEST,) * 2 if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else call.precision


def _dilates(steps: Sequence[int]) -> bool:
    return any(step != 1 for step in steps)


def _transposed_filter(w: jax.Array, groups: int) -> jax.Array:
    return lax.rev(swap_filter(w, groups), range(w.ndim - 2))


def _transposed(axis: Axis, lhs_dilation: int) -> Axis:
    """The strided axis whose backward-data pass is `axis` with a dilated input, at stride 1."""
    size = (axis.size - 1) * lhs_dilation + 1 + axis.low + axis.high - axis.reach
    return Axis(size, axis.taps, lhs_dilation, axis.dilation, axis.reach - axis.low, axis.reach - axis.high)
