"""The models of the training benchmark, as a Flax user would write them. Each maps images to logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from jaxconv import linen as fused

BF16 = jnp.bfloat16


class ResNet50(nn.Module):
    """Version 1.5, with the stride in the 3x3 layer. `fuses` swaps each convolution and its norm for one layer."""

    fuses: bool = False

    def layer(
        self, x: jax.Array, features: int, taps: int, activation: Any = nn.relu, residual: Any = None, **geometry: Any
    ) -> jax.Array:
        conv = {"features": features, "kernel_size": (taps, taps), "use_bias": False, "dtype": BF16} | geometry
        norm: dict[str, Any] = {"use_running_average": False, "momentum": 0.9}
        if self.fuses:
            return fused.ConvBatchNorm(**conv, **norm, activation=activation)(x, residual=residual)
        y = nn.BatchNorm(**norm, dtype=BF16)(nn.Conv(**conv)(x))
        y = y if residual is None else y + residual
        return activation(y) if activation else y

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(self.layer(x, 64, 7, strides=2, padding=3), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                shortcut = x if block else self.layer(x, 4 * width, 1, None, strides=stride)
                x = self.layer(self.layer(x, width, 1), width, 3, strides=stride)
                x = self.layer(x, 4 * width, 1, residual=shortcut)
        return nn.Dense(1000, dtype=BF16)(x.mean((1, 2)))


class ConvNeXtTiny(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv, dense, norm = (
            partial(nn.Conv, dtype=BF16),
            partial(nn.Dense, dtype=BF16),
            partial(nn.LayerNorm, dtype=BF16),
        )
        for stage, blocks in enumerate((3, 3, 9, 3)):
            width = 96 << stage
            x = conv(width, (2, 2), 2)(norm()(x)) if stage else norm()(conv(width, (4, 4), 4)(x))
            for block in range(blocks):
                y = norm()(conv(width, (7, 7), feature_group_count=width)(x))
                y = dense(width)(nn.gelu(dense(4 * width)(y)))
                x += self.param(f"scale_{stage}_{block}", nn.initializers.constant(1e-6), width).astype(BF16) * y
        return dense(1000)(norm()(x.mean((1, 2))))


class UNet3D(nn.Module):
    """In the manner of nnU-Net. `inserts_zeros` spreads the pixels by hand, which avoids XLA's transposed layers."""

    inserts_zeros: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            for strides in (stride, 1):
                x = nn.leaky_relu(nn.InstanceNorm(dtype=BF16)(nn.Conv(width, (3, 3, 3), strides, dtype=BF16)(x)))
            return x

        def enlarged(x: jax.Array, width: int, name: str) -> jax.Array:
            if not self.inserts_zeros:
                return nn.ConvTranspose(width, (2, 2, 2), (2, 2, 2), dtype=BF16, name=name)(x)
            spread = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *[(1, 1, 1)] * 3, (0, 0, 0)])
            return nn.Conv(width, (2, 2, 2), padding="VALID", dtype=BF16, name=name)(lax.optimization_barrier(spread))

        skips = [block(x, 32)]
        for width in (64, 128, 256):
            skips.append(block(skips[-1], width, 2))
        x = skips.pop()
        for skip in reversed(skips):
            width = skip.shape[-1]
            x = block(jnp.concatenate([enlarged(x, width, f"up_{width}"), skip], -1), width)
        return nn.Conv(4, (1, 1, 1), dtype=BF16)(x)


class WideResNet16(nn.Module):
    """WRN-16-4 with group norm, as differentially private training uses it."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        activated: Callable[[jax.Array], jax.Array] = lambda x: nn.relu(nn.GroupNorm(16)(x))  # noqa: E731
        conv = partial(nn.Conv, use_bias=False)
        x = conv(16, (3, 3))(x)
        for stage in range(3):
            for block in range(2):
                width, stride, y = 64 << stage, 2 if stage and not block else 1, activated(x)
                shortcut = x if block else conv(width, (1, 1), stride)(y)
                x = shortcut + conv(width, (3, 3))(activated(conv(width, (3, 3), stride)(y)))
        return nn.Dense(10)(activated(x).mean((1, 2)))
