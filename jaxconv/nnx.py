"""Flax nnx layers on jaxconv's kernels, with the bias and the activation fused."""

from typing import Any

import jax
from flax import nnx
from jax import lax

from jaxconv.api import layers
from jaxconv.api.formulas import Addends

__all__ = ["Conv", "ConvBatchNorm", "ConvTranspose"]


class Conv(nnx.Conv):
    """`flax.nnx.Conv`, with the same arguments and parameters.

    Args:
      activation: "relu", "leaky_relu", "gelu", "silu" or that function of `jax.nn`. Any other function runs unfused.
    """

    def __init__(self, *args: Any, activation: layers.ActivationLike = None, **kwargs: Any) -> None:
        layers.activation_function(activation)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if layers.obstacle(self, inputs):
            return layers.activation_function(self.activation)(super().__call__(inputs, out_sharding))
        x, kernel, bias = self.promote_dtype((inputs, *_parameters(self)), dtype=self.dtype)
        own = out_sharding if x.ndim == kernel.ndim else None
        y = layers.conv(self, x, kernel, Addends(bias), self.activation, out_sharding=own).result
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, with the same arguments and parameters, and with an `activation` as in `Conv`."""

    def __init__(self, *args: Any, activation: layers.ActivationLike = None, **kwargs: Any) -> None:
        layers.activation_function(activation)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def __call__(self, inputs: jax.Array) -> jax.Array:
        if layers.obstacle(self, inputs):
            return layers.activation_function(self.activation)(super().__call__(inputs))
        return layers.conv_transpose(self, *self.promote_dtype((inputs, *_parameters(self)), dtype=self.dtype))


class ConvBatchNorm(Conv):
    """`activation(batch_norm(conv(inputs)) + residual)`, with the statistics from the convolution's own kernel.

    It takes the arguments of `Conv`, and those below of `flax.nnx.BatchNorm`, which it has as `norm`.
    """

    def __init__(
        self,
        *args: Any,
        use_bias: bool = False,
        use_running_average: bool = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        axis_name: Any = None,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, use_bias=use_bias, rngs=rngs, **kwargs)
        self.norm = nnx.BatchNorm(
            self.out_features,
            use_running_average=use_running_average,
            momentum=momentum,
            epsilon=epsilon,
            param_dtype=self.param_dtype,
            scale_init=scale_init,
            axis_name=axis_name,
            rngs=rngs,
        )

    def __call__(
        self, inputs: jax.Array, use_running_average: bool | None = None, *, residual: jax.Array | None = None
    ) -> jax.Array:
        if obstacle := layers.obstacle(self, inputs):
            raise ValueError(f"in ConvBatchNorm, {obstacle}")
        own: Any = self.norm
        is_fixed = own.use_running_average if use_running_average is None else use_running_average
        running = (own.mean[...], own.var[...]) if is_fixed else None
        norm = layers.Norm(own.scale[...], own.bias[...], own.epsilon, own.axis_name, running)
        kernel, bias = _parameters(self)
        y, *statistics = layers.conv_batch_norm(
            self,
            lambda *arrays: self.promote_dtype(arrays, dtype=self.dtype),
            inputs,
            kernel,
            Addends(bias, residual),
            norm,
        )
        if not is_fixed:
            for variable, value in zip((own.mean, own.var), statistics, strict=True):
                variable[...] = lax.stop_gradient(own.momentum * variable[...] + (1 - own.momentum) * value)
        return y


def _parameters(layer: Conv | ConvTranspose) -> tuple[jax.Array, jax.Array | None]:
    return layers.masked(layer, layer.kernel[...]), None if layer.bias is None else layer.bias[...]
