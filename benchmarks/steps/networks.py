"""The models of the benchmark of steps, as users write them, with nothing of jaxconv in them."""

from functools import partial
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


def conv(x: Array, features: int, taps: int, stride: int = 1, **options: Any) -> Array:
    rank = x.ndim - 2
    return nn.Conv(features, (taps,) * rank, (stride,) * rank, dtype=x.dtype, **options)(x)


def conv_transpose(x: Array, features: int, taps: int, stride: int) -> Array:
    rank = x.ndim - 2
    return nn.ConvTranspose(features, (taps,) * rank, (stride,) * rank, dtype=x.dtype)(x)


def conv_batch_norm(x: Array, features: int, taps: int, stride: int = 1, train: bool = True, **options: Any) -> Array:
    return nn.BatchNorm(not train, dtype=x.dtype)(conv(x, features, taps, stride, use_bias=False, **options))


def group_norm(x: Array, groups: int = 32) -> Array:
    return nn.GroupNorm(groups, dtype=x.dtype)(x)


def upsample(x: Array) -> Array:
    n, h, w, c = x.shape
    return jax.image.resize(x, (n, 2 * h, 2 * w, c), "nearest")


def resnet50(x: Array, train: bool = True) -> Array:
    layer = partial(conv_batch_norm, train=train)
    x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
    for i, blocks in enumerate((3, 4, 6, 3)):
        for j in range(blocks):
            c, stride = 64 << i, 2 if i and not j else 1
            y = layer(nn.relu(layer(nn.relu(layer(x, c, 1)), c, 3, stride)), 4 * c, 1)
            x = nn.relu(y + (x if j else layer(x, 4 * c, 1, stride)))
    return nn.Dense(1000, dtype=x.dtype)(x.mean((1, 2)))


def efficientnet_b0(x: Array) -> Array:
    x = nn.silu(conv_batch_norm(x, 32, 3, 2))
    stages = (
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 40, 2, 2, 5),
        (6, 80, 3, 2, 3),
        (6, 112, 3, 1, 5),
        (6, 192, 4, 2, 5),
    )
    for expand, features, blocks, stride, taps in (*stages, (6, 320, 1, 1, 3)):
        for j in range(blocks):
            wide = expand * x.shape[-1]
            y = nn.silu(conv_batch_norm(x, wide, 1)) if expand > 1 else x
            y = nn.silu(conv_batch_norm(y, wide, taps, 1 if j else stride, feature_group_count=wide))
            gate = conv(nn.silu(conv(y.mean((1, 2), keepdims=True), x.shape[-1] // 4, 1)), wide, 1)
            y = conv_batch_norm(y * nn.sigmoid(gate), features, 1)
            x = x + y if j else y
    return nn.Dense(1000, dtype=x.dtype)(nn.silu(conv_batch_norm(x, 1280, 1)).mean((1, 2)))


def convnext_t(x: Array) -> Array:
    for i, blocks in enumerate((3, 3, 9, 3)):
        c, taps = 96 << i, 2 if i else 4
        x = nn.LayerNorm(dtype=x.dtype)(conv(x, c, taps, taps))
        for _ in range(blocks):
            y = nn.LayerNorm(dtype=x.dtype)(conv(x, c, 7, feature_group_count=c))
            x = x + nn.Dense(c, dtype=x.dtype)(nn.gelu(nn.Dense(4 * c, dtype=x.dtype)(y)))
    return nn.Dense(1000, dtype=x.dtype)(x.mean((1, 2)))


def unet3d(x: Array) -> Array:
    def layer(x: Array, c: int, stride: int = 1) -> Array:
        return nn.leaky_relu(nn.InstanceNorm(dtype=x.dtype)(conv(x, c, 3, stride)))

    skips = []
    for i, c in enumerate((32, 64, 128, 256)):
        x = layer(layer(x, c, 2 if i else 1), c)
        skips.append(x)
    for skip in skips[-2::-1]:
        c = skip.shape[-1]
        x = layer(layer(jnp.concatenate([conv_transpose(x, c, 2, 2), skip], -1), c), c)
    return conv(x, 4, 1)


def wide_resnet(x: Array) -> Array:
    x = conv(x, 16, 3)
    for i, c in enumerate((64, 128, 256)):
        for j in range(2):
            stride = 2 if i and not j else 1
            y = conv(nn.relu(group_norm(conv(nn.relu(group_norm(x, 16)), c, 3, stride), 16)), c, 3)
            x = y + (x if j else conv(x, c, 1, stride))
    return nn.Dense(10)(x.mean((1, 2)))


def diffusion_block(x: Array, c: int, time: Array | None = None) -> Array:
    y = conv(nn.silu(group_norm(x)), c, 3)
    if time is not None:
        y = y + nn.Dense(c, dtype=x.dtype)(time)[:, None, None]
    y = conv(nn.silu(group_norm(y)), c, 3)
    return y + (x if x.shape[-1] == c else conv(x, c, 1))


def vae_decoder(z: Array) -> Array:
    """Stable Diffusion's, without its one attention layer."""
    x = diffusion_block(diffusion_block(conv(z, 512, 3), 512), 512)
    for i, c in enumerate((512, 512, 256, 128)):
        for _ in range(3):
            x = diffusion_block(x, c)
        if i < 3:
            x = conv(upsample(x), c, 3)
    return conv(nn.silu(group_norm(x)), 3, 3)


def diffusion_unet(x: Array, time: Array) -> Array:
    """DDPM's, without attention."""
    time, widths = nn.silu(nn.Dense(512, dtype=x.dtype)(time)), (128, 256, 256)
    skips = [x := conv(x, 128, 3)]
    for i, c in enumerate(widths):
        for _ in range(2):
            skips.append(x := diffusion_block(x, c, time))
        if i < 2:
            skips.append(x := conv(x, c, 3, 2))
    for i, c in reversed(list(enumerate(widths))):
        for _ in range(3):
            x = diffusion_block(jnp.concatenate([x, skips.pop()], -1), c, time)
        if i:
            x = conv(upsample(x), c, 3)
    return conv(nn.silu(group_norm(x)), 3, 3)


def vocoder(mel: Array) -> Array:
    """HiFi-GAN's generator."""
    x = conv(mel, 512, 7)
    for stride in (8, 8, 2, 2):
        c = x.shape[-1] // 2
        x, branches = conv_transpose(nn.leaky_relu(x, 0.1), c, 2 * stride, stride), []
        for taps in (3, 7, 11):
            y = x
            for dilation in (1, 3, 5):
                y = y + conv(
                    nn.leaky_relu(conv(nn.leaky_relu(y, 0.1), c, taps, kernel_dilation=dilation), 0.1), c, taps
                )
            branches.append(y)
        x = sum(branches[1:], branches[0]) / 3
    return jnp.tanh(conv(nn.leaky_relu(x), 1, 7))


class PeriodicResNet(eqx.Module):
    """A surrogate for a PDE on a torus, in Equinox: channels-first, one example at a time."""

    convs: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.GroupNorm]

    def __init__(self, width: int = 96, blocks: int = 6) -> None:
        layer = partial(eqx.nn.Conv2d, kernel_size=3, padding=1, padding_mode="CIRCULAR", key=jax.random.key(0))
        self.convs = [layer(2, width), *(layer(width, width) for _ in range(2 * blocks)), layer(width, 2)]
        self.norms = [eqx.nn.GroupNorm(8, width) for _ in range(2 * blocks)]

    def __call__(self, x: Array) -> Array:
        x = self.convs[0](x)
        for i in range(0, len(self.norms), 2):
            y = self.convs[i + 1](jax.nn.gelu(self.norms[i](x)))
            x = x + self.convs[i + 2](jax.nn.gelu(self.norms[i + 1](y)))
        return self.convs[-1](x)
