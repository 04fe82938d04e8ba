"""What the linen and the nnx layers compute. Flax gives both the same attributes, which is all that these read."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.api import options
from jaxconv.api.arguments import trace_lax
from jaxconv.api.formulas import ACTIVATIONS, Addends, Outputs, normalised
from jaxconv.api.functions import conv_general_dilated
from jaxconv.api.fused import fuse
from jaxconv.api.fused_arguments import parse_activation, per_axis
from jaxconv.fusion.jaxprs.atoms import has_views
from jaxconv.fusion.layers.primitive import as_layer
from jaxconv.ops.mesh import on_mesh
from jaxconv.ops.widths import wide

ActivationLike = str | Callable[[jax.Array], jax.Array] | None

_FUSABLE = {jax.nn.relu: "relu", jax.nn.leaky_relu: "leaky_relu", jax.nn.gelu: "gelu", jax.nn.silu: "silu"}
_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def activation_function(activation: ActivationLike) -> Callable[[jax.Array], jax.Array]:
    return activation if callable(activation) else ACTIVATIONS[parse_activation(activation)]


def obstacle(layer: Any, inputs: jax.Array) -> str | None:
    """What, if anything, leaves the layer to Flax's own code."""
    for name in ("conv_general_dilated", "conv_general_dilated_cls"):
        if (hook := getattr(layer, name, None)) not in (None, lax.conv_general_dilated, conv_general_dilated):
            return f"{name} must be left out, got {hook}"
    for name, dtype in (("inputs", inputs.dtype), ("dtype", layer.dtype), ("param_dtype", layer.param_dtype)):
        if dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating):
            return f"{name} must be real, got {jnp.dtype(dtype)}"
    if not isinstance(layer.kernel_size, int) and not 1 <= len(layer.kernel_size) <= 3:
        return f"kernel_size must have 1 to 3 axes, got {layer.kernel_size}"
    return None


def masked(layer: Any, kernel: jax.Array) -> jax.Array:
    if layer.mask is not None and layer.mask.shape != kernel.shape:
        raise ValueError(f"mask must have the kernel's shape, {kernel.shape}, got {layer.mask.shape}")
    return kernel if layer.mask is None else kernel * layer.mask


def conv(
    layer: Any,
    x: jax.Array,
    kernel: jax.Array,
    addends: Addends,
    activation: ActivationLike,
    statistics: bool = False,
    out_sharding: Any = None,
) -> Outputs:
    """`out_sharding` is for inputs with one batch axis."""
    rank, padding, mode = kernel.ndim - 2, layer.padding, "zeros"
    batch, x = _one_batch_axis(x, rank)
    if isinstance(padding, str) and padding in _PAD_MODES:
        dilations = per_axis("kernel_dilation", layer.kernel_dilation, rank)
        reaches = [(taps - 1) * dilation for taps, dilation in zip(kernel.shape, dilations, strict=False)]
        mode, padding = _PAD_MODES[padding], [(reach // 2, reach - reach // 2) for reach in reaches]
        # Flax pads before it dilates the input.
        if max(per_axis("input_dilation", layer.input_dilation, rank)) > 1 or not has_views(x.shape[1:-1]):
            x, mode, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], mode), "zeros", "VALID"
    if isinstance(padding, str) and padding == "CAUSAL" and rank > 1:
        raise ValueError(f"padding may be 'CAUSAL' only for one spatial axis, as in Flax, got {rank} of them")
    if addends.residual is not None:
        addends = addends._replace(residual=_one_batch_axis(addends.residual, rank)[1])
    geometry = (layer.strides, padding, layer.kernel_dilation, layer.input_dilation, layer.feature_group_count)
    outputs = _fused(layer, x, kernel, addends, geometry, activation, statistics, mode, out_sharding)
    return outputs._replace(result=outputs.result.reshape(*batch, *outputs.result.shape[1:]))


def conv_transpose(layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    rank, padding = kernel.ndim - 2, layer.padding
    batch, x = _one_batch_axis(x, rank)
    if layer.transpose_kernel:
        kernel = lax.rev(kernel, range(rank)).swapaxes(-1, -2)
    is_circular = isinstance(padding, str) and padding == "CIRCULAR"
    strides, dilations = (per_axis(name, getattr(layer, name), rank) for name in ("strides", "kernel_dilation"))
    if isinstance(padding, str):
        shapes = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (x, kernel))
        arguments = {"strides": strides, "rhs_dilation": dilations, "dimension_numbers": None}
        padding = trace_lax(
            lax.conv_transpose, *shapes, padding="VALID" if is_circular else padding, **arguments
        ).padding
    geometry = (1, padding, dilations, strides, 1)
    if is_circular:
        y = _fused(layer, x, kernel, Addends(), geometry, None).result
        for axis, stride in enumerate(strides, 1):
            y = _wrapped(y, axis, x.shape[axis] * stride, rounds_up=not layer.transpose_kernel)
        y = activation_function(layer.activation)(y if bias is None else y + jnp.broadcast_to(bias, y.shape))
    else:
        y = _fused(layer, x, kernel, Addends(bias), geometry, layer.activation).result
    return y.reshape(*batch, *y.shape[1:])


class Norm(NamedTuple):
    """The parameters of a batch norm. `running` holds the mean and the variance to use in place of the batch's."""

    scale: jax.Array
    offset: jax.Array
    epsilon: float
    axis_name: Any
    running: tuple[jax.Array, jax.Array] | None


def conv_batch_norm(
    layer: Any, promote: Callable[..., Any], x: jax.Array, kernel: jax.Array, addends: Addends, norm: Norm
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The result, and the mean and the variance that normalised it."""
    if norm.running is not None:
        # The norm is then a scale for the filter and a bias, and the whole layer is one kernel.
        mean, variance = norm.running
        factor, dtype = norm.scale * lax.rsqrt(variance + norm.epsilon), promote(x, kernel, addends.bias)[0].dtype
        bias = norm.offset + ((0 if addends.bias is None else addends.bias) - mean) * factor
        scaled = (kernel * jnp.broadcast_to(factor, kernel.shape)).astype(dtype)
        outputs = conv(layer, x.astype(dtype), scaled, addends._replace(bias=bias), layer.activation)
        return outputs.result, mean, variance

    x, kernel, bias = promote(x, kernel, addends.bias)
    y, mean, variance = conv(layer, x, kernel, Addends(bias), None, statistics=True)
    if norm.axis_name is not None:
        whole_mean = lax.pmean(mean, norm.axis_name)
        mean, variance = whole_mean, lax.pmean(variance + (mean - whole_mean) ** 2, norm.axis_name)
    if addends.residual is not None and addends.residual.shape != y.shape:
        raise ValueError(f"residual must have the result's shape, {y.shape}, got {addends.residual.shape}")
    vectors = (
        each.astype(wide(y.dtype)) for each in (mean, norm.scale * lax.rsqrt(variance + norm.epsilon), norm.offset)
    )
    name = _fusable(layer.activation)
    operands = jax.tree.leaves((y, *vectors, addends.residual))
    (result,) = on_mesh(
        partial(as_layer, normalised, parse_activation(name), options.current()), operands, [jax.typeof(y).sharding]
    )
    return result if name else activation_function(layer.activation)(result), mean, variance


def _fusable(activation: ActivationLike) -> str | None:
    """Any function may be the activation. This is its name, if the kernels have it."""
    if callable(activation):
        return next((name for known, name in _FUSABLE.items() if known is activation), None)
    return activation


def _fused(
    layer: Any,
    x: jax.Array,
    kernel: jax.Array,
    addends: Addends,
    geometry: Any,
    activation: ActivationLike,
    statistics: bool = False,
    padding_mode: str = "zeros",
    out_sharding: Any = None,
) -> Outputs:
    name, out_dtype = _fusable(activation), getattr(layer, "preferred_element_type", None)
    outputs = fuse(
        x,
        kernel,
        addends,
        geometry,
        name,
        out_dtype,
        layer.precision,
        statistics,
        padding_mode=padding_mode,
        out_sharding=out_sharding,
    )
    return outputs if name else outputs._replace(result=activation_function(activation)(outputs.result))


def _one_batch_axis(x: jax.Array, rank: int) -> tuple[tuple[int, ...], jax.Array]:
    if x.ndim <= rank:
        raise ValueError(f"inputs must be [*batch, {rank} spatial axes, channels], got shape {x.shape}")
    batch = x.shape[: -rank - 1]
    return batch, x.reshape(prod(batch), *x.shape[-rank - 1 :])


def _wrapped(y: jax.Array, axis: int, period: int, *, rounds_up: bool) -> jax.Array:
    """Adds up the positions that are a period apart, with the middle of the axis in the middle of the period."""
    before = (-(y.shape[axis] - period) % (2 * period) + rounds_up) // 2
    pads = [(before, -(before + y.shape[axis]) % period) if i == axis else (0, 0) for i in range(y.ndim)]
    return jnp.pad(y, pads).reshape(*y.shape[:axis], -1, period, *y.shape[axis + 1 :]).sum(axis)
