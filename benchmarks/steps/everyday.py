"""Models with more than norms between their convolutions: caches, pooling, resizing and loops."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.steps.networks import conv, conv_batch_norm, group_norm, upsample


def _activated(x: Array) -> Array:
    return nn.silu(nn.RMSNorm(dtype=x.dtype)(x))


def _doubled(x: Array) -> Array:
    return x.repeat(2, 1).repeat(2, 2)


class _Chunk(nn.Module):
    """Each layer keeps its last two input frames for the next chunk."""

    @nn.compact
    def __call__(self, x: Array, kept: list[Array]) -> tuple[Array, list[Array]]:
        earlier, keep = iter(kept), []

        def causal(x: Array, c: int) -> Array:
            x = jnp.concatenate([next(earlier, jnp.zeros((1, 2, *x.shape[2:]), x.dtype)), x], 1)
            keep.append(x[:, -2:])
            return conv(x, c, 3, padding=((0, 0), (1, 1), (1, 1)))

        x = causal(x, 384)
        for i, c in enumerate((384, 192, 96)):
            for _ in range(2):
                x = causal(_activated(causal(_activated(x), c)), c) + (x if x.shape[-1] == c else conv(x, c, 1))
            if i < 2:
                x = conv(upsample(x[0].astype(jnp.float32)).astype(x.dtype), c // 2, 3)[None]
        return causal(_activated(x), 3), keep


def causal_decoder(chunks: Array) -> Array:
    """A streaming video decoder."""
    decode, kept, frames = _Chunk(), list[Array](), []
    for chunk in chunks:
        y, kept = decode(chunk, kept)
        frames.append(y)
    return jnp.concatenate(frames, 1)


def world_model(frames: Array) -> Array:
    """An autoencoder of small frames, with RMS norms over channels, and pooling written as a reshape."""
    x = frames
    for c in (64, 96, 128, 128):
        n, h, w, _ = (x := conv(x, c, 5)).shape
        x = _activated(x.reshape(n, h // 2, 2, w // 2, 2, c).max((2, 4)))
    for c in (128, 96, 64):
        x = _activated(conv(_doubled(x), c, 5))
    return nn.sigmoid(conv(_doubled(x), 3, 5)) - frames


def segmenter(x: Array) -> Array:
    """The textbook U-Net: max pooling down, bilinear resizing up, and dropout."""

    def block(x: Array, c: int) -> Array:
        return nn.relu(conv_batch_norm(nn.relu(conv_batch_norm(x, c, 3)), c, 3))

    skips = []
    for c in (32, 64, 128, 256):
        skips.append(x := block(x, c))
        x = nn.max_pool(x, (2, 2), (2, 2))
    x = block(nn.Dropout(0.1)(x, deterministic=False, rng=jax.random.key(0)), 256)
    for skip in skips[::-1]:
        x = jax.image.resize(x, (*skip.shape[:-1], x.shape[-1]), "bilinear")
        x = block(jnp.concatenate([skip, x], -1), max(32, skip.shape[-1] // 2))
    return conv(x, 8, 1)


class _Advance(nn.Module):
    @nn.compact
    def __call__(self, u: Array, _: None) -> tuple[Array, Array]:
        x = conv(u, 64, 3)
        for _block in range(3):
            x = x + conv(nn.gelu(group_norm(conv(nn.gelu(group_norm(x, 8)), 64, 3), 8)), 64, 3)
        u = u + conv(x, u.shape[-1], 3)
        return u, u


def rollout(u: Array) -> Array:
    """A learned time step, applied 8 times by `scan` and differentiated through."""
    return nn.scan(_Advance, variable_broadcast="params", split_rngs={"params": False}, length=8)()(u, None)[1]


class _Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, Any]:
        y = conv(nn.relu(nn.LayerNorm(dtype=x.dtype)(x)), 128, 3)
        return x + conv(nn.relu(nn.LayerNorm(dtype=x.dtype)(y)), 128, 3), None


def scanned_layers(x: Array) -> Array:
    """Twelve equal residual blocks whose parameters are stacked, which is how JAX users keep compilation short."""
    blocks = nn.scan(_Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=12)
    return blocks()(conv(x, 128, 3), None)[0]
