"""Published models with norms over channels, dense layers, pooling, resizing or attention beside their convolutions."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.steps.networks import conv, conv_batch_norm, group_norm


class _Scaled(nn.Module):
    """By a learned factor for each channel."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return x * self.param("scale", nn.initializers.constant(0.1), x.shape[-1:]).astype(x.dtype)


def _gated(x: Array) -> Array:
    return jnp.multiply(*jnp.split(x, 2, -1))


def _naf_block(x: Array) -> Array:
    c = x.shape[-1]
    y = _gated(conv(conv(nn.LayerNorm(dtype=x.dtype)(x), 2 * c, 1), 2 * c, 3, feature_group_count=2 * c))
    x += _Scaled()(conv(y * conv(y.mean((1, 2), keepdims=True), c, 1), c, 1))
    return x + _Scaled()(conv(_gated(conv(nn.LayerNorm(dtype=x.dtype)(x), 2 * c, 1)), c, 1))


def nafnet(image: Array) -> Array:
    """The restorer of Chen et al. (2022), of width 32, with one block at each level and four in the middle."""
    x, skips = conv(image, 32, 3), []
    for _ in range(4):
        skips.append(x := _naf_block(x))
        x = conv(x, 2 * x.shape[-1], 2, 2)
    for _ in range(4):
        x = _naf_block(x)
    for skip in skips[::-1]:
        n, h, w, c = (x := conv(x, 2 * x.shape[-1], 1, use_bias=False)).shape
        x = _naf_block(x.reshape(n, h, w, c // 4, 2, 2).transpose(0, 1, 4, 2, 5, 3).reshape(skip.shape) + skip)
    return conv(x, 3, 3) + image


def poolformer(x: Array) -> Array:
    """PoolFormer-S12 of Yu et al. (2022), whose blocks mix pixels by average pooling."""
    for index, (c, blocks) in enumerate(((64, 2), (128, 2), (320, 6), (512, 2))):
        x = conv(x, c, 3, 2) if index else conv(x, c, 7, 4)
        for _ in range(blocks):
            y = group_norm(x, 1)
            x += _Scaled()(nn.avg_pool(y, (3, 3), padding="SAME", count_include_pad=False).astype(x.dtype) - y)
            wide = nn.gelu(nn.Dense(4 * c, dtype=x.dtype)(group_norm(x, 1)), approximate=False)
            x += _Scaled()(nn.Dense(c, dtype=x.dtype)(wide))
    return nn.Dense(1000, dtype=x.dtype)(group_norm(x, 1).mean((1, 2)))


def _enlarged(x: Array, factor: int, method: str) -> Array:
    return jax.image.resize(x, (len(x), factor * x.shape[1], factor * x.shape[2], x.shape[3]), method)


def semantic_fpn(x: Array) -> Array:
    """The segmenter of Kirillov et al. (2019), on a ResNet-18, for 19 classes."""
    x, levels = nn.max_pool(nn.relu(conv_batch_norm(x, 64, 7, 2)), (3, 3), (2, 2), "SAME"), []
    for c in (64, 128, 256, 512):
        for _ in range(2):
            stride = c // x.shape[-1]
            y = conv_batch_norm(nn.relu(conv_batch_norm(x, c, 3, stride)), c, 3)
            x = nn.relu(y + (conv_batch_norm(x, c, 1, stride) if stride > 1 else x))
        levels.append(x)
    heads, above = [], None
    for depth, level in reversed([*enumerate(levels)]):
        above = conv(level, 256, 1) if above is None else conv(level, 256, 1) + _enlarged(above, 2, "nearest")
        y = conv(above, 256, 3)
        for _ in range(max(1, depth)):
            y = nn.relu(group_norm(conv(y, 128, 3)))
            y = _enlarged(y, 2, "bilinear") if depth else y
        heads.append(y)
    return _enlarged(conv(sum(heads[1:], heads[0]), 19, 1), 4, "bilinear")


def whisper_encoder(mel: Array) -> Array:
    """The tiny speech encoder of Radford et al. (2022): two convolutions, and a transformer over 1,500 frames."""
    norm, gelu = partial(nn.LayerNorm, dtype=mel.dtype), partial(nn.gelu, approximate=False)
    x = gelu(conv(gelu(conv(mel, 384, 3)), 384, 3, 2))
    angles = jnp.outer(jnp.arange(x.shape[1]), jnp.geomspace(1, 1e-4, 192))
    x += jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1).astype(x.dtype)
    for _ in range(4):
        x += nn.MultiHeadAttention(6, dtype=x.dtype)(norm()(x))
        x += nn.Dense(384, dtype=x.dtype)(gelu(nn.Dense(1536, dtype=x.dtype)(norm()(x))))
    return norm()(x)
