"""Flax linen layers on jaxconv's kernels, with the bias and the activation fused."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxconv.api import layers
from jaxconv.api.formulas import Addends

__all__ = ["Conv", "ConvBatchNorm", "ConvTranspose"]


class Conv(nn.Conv):
    """`flax.linen.Conv`, with the same arguments and parameters.

    Attributes:
      activation: "relu", "leaky_relu", "gelu", "silu" or that function of `jax.nn`. Any other function runs unfused.
    """

    activation: layers.ActivationLike = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if layers.obstacle(self, inputs):
            return layers.activation_function(self.activation)(super().__call__(inputs))
        parameters = _parameters(self, _group_channels(self, inputs), self.features)
        x, kernel, bias = _promoted(self, inputs, *parameters)
        return layers.conv(self, x, kernel, Addends(bias), self.activation).result


class ConvTranspose(nn.ConvTranspose):
    """`flax.linen.ConvTranspose`, with the same arguments and parameters, and with an `activation` as in `Conv`."""

    activation: layers.ActivationLike = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if layers.obstacle(self, inputs):
            return layers.activation_function(self.activation)(super().__call__(inputs))
        channels = (inputs.shape[-1], self.features)[:: -1 if self.transpose_kernel else 1]
        return layers.conv_transpose(self, *_promoted(self, inputs, *_parameters(self, *channels)))


class ConvBatchNorm(Conv):
    """`activation(batch_norm(conv(inputs)) + residual)`, with the statistics from the convolution's own kernel.

    It takes the arguments of `Conv`, and those below of `flax.linen.BatchNorm`, whose variables it has under "norm".
    """

    use_bias: bool = False
    use_running_average: bool | None = None
    momentum: float = 0.99
    epsilon: float = 1e-5
    scale_init: nn.initializers.Initializer = nn.initializers.ones
    axis_name: Any = None

    @nn.compact
    def __call__(
        self, inputs: jax.Array, use_running_average: bool | None = None, *, residual: jax.Array | None = None
    ) -> jax.Array:
        if obstacle := layers.obstacle(self, inputs):
            raise ValueError(f"in ConvBatchNorm, {obstacle}")
        is_fixed = nn.merge_param("use_running_average", self.use_running_average, use_running_average)
        kernel, bias = _parameters(self, _group_channels(self, inputs), self.features)
        scale, offset, running = _NormVariables(name="norm")(self.features, self.scale_init, self.param_dtype)
        axis_name = None if self.is_initializing() else self.axis_name
        norm = layers.Norm(
            scale, offset, self.epsilon, axis_name, tuple(each.value for each in running) if is_fixed else None
        )
        promote = partial(_promoted, self)
        y, *statistics = layers.conv_batch_norm(self, promote, inputs, kernel, Addends(bias, residual), norm)
        if not (is_fixed or self.is_initializing()):
            for variable, value in zip(running, statistics, strict=True):
                variable.value = self.momentum * variable.value + (1 - self.momentum) * value
        return y


class _NormVariables(nn.Module):
    @nn.compact
    def __call__(self, features: int, scale_init: nn.initializers.Initializer, dtype: Any) -> tuple[Any, Any, Any]:
        fills = {"mean": 0, "var": 1}
        running = [
            self.variable("batch_stats", name, jnp.full, features, fill, jnp.float32) for name, fill in fills.items()
        ]
        scale = self.param("scale", scale_init, (features,), dtype)
        return scale, self.param("bias", nn.initializers.zeros, (features,), dtype), running


def _group_channels(layer: Conv, inputs: jax.Array) -> int:
    channels, groups = inputs.shape[-1], layer.feature_group_count
    if groups < 1 or channels % groups:
        raise ValueError(f"feature_group_count must divide the {channels} channels of the inputs, got {groups}")
    return channels // groups


def _promoted(layer: Conv | ConvTranspose, *arrays: Any) -> Any:
    return layer.promote_dtype(*arrays, dtype=layer.dtype)


def _parameters(layer: Conv | ConvTranspose, *channels: int) -> tuple[jax.Array, jax.Array | None]:
    taps = (layer.kernel_size,) if isinstance(layer.kernel_size, int) else layer.kernel_size
    kernel = layers.masked(layer, layer.param("kernel", layer.kernel_init, (*taps, *channels), layer.param_dtype))
    return kernel, layer.param(
        "bias", layer.bias_init, (layer.features,), layer.param_dtype
    ) if layer.use_bias else None
