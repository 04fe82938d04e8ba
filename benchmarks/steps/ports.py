"""Models as they are ported from PyTorch: plain functions of a dict of parameters, with channels first.

Each function ending in `_shapes` gives that dict's shapes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def layer_shapes(outputs: int, inputs: int, *taps: int) -> dict[str, jax.ShapeDtypeStruct]:
    shapes = {"weight": (outputs, inputs, *taps), "bias": (outputs,)}
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def conv(layer: Any, x: Array, stride: int = 1, padding: Any = "SAME", **dilations: Any) -> Array:
    weight, bias = (layer[name].astype(x.dtype) for name in ("weight", "bias"))
    y = lax.conv_general_dilated(x, weight, [stride] * (x.ndim - 2), padding, **dilations)
    return y + bias.reshape(-1, *[1] * (x.ndim - 2))


def cyclegan_shapes() -> Any:
    return {
        "stem": layer_shapes(64, 3, 7, 7),
        "down": [layer_shapes(2 * c, c, 3, 3) for c in (64, 128)],
        "blocks": [[layer_shapes(256, 256, 3, 3) for _ in range(2)] for _ in range(9)],
        "up": [layer_shapes(c, 2 * c, 3, 3) for c in (128, 64)],
        "head": layer_shapes(3, 64, 7, 7),
    }


def cyclegan(parameters: Any, x: Array) -> Array:
    """The generator of Zhu et al. (2017), with nine residual blocks."""

    def normed(x: Array) -> Array:
        wide = x.astype(jnp.float32)
        return ((wide - wide.mean((2, 3), keepdims=True)) / jnp.sqrt(wide.var((2, 3), keepdims=True) + 1e-5)).astype(
            x.dtype
        )

    def reflected(layer: Any, x: Array) -> Array:
        width = layer["weight"].shape[-1] // 2
        return conv(layer, jnp.pad(x, [(0, 0), (0, 0), (width, width), (width, width)], "reflect"), padding="VALID")

    x = jnp.maximum(normed(reflected(parameters["stem"], x)), 0)
    for layer in parameters["down"]:
        x = jnp.maximum(normed(conv(layer, x, 2, [(1, 1)] * 2)), 0)
    for first, second in parameters["blocks"]:
        x += normed(reflected(second, jnp.maximum(normed(reflected(first, x)), 0)))
    for layer in parameters["up"]:
        x = jnp.maximum(normed(conv(layer, x, padding=[(1, 2)] * 2, lhs_dilation=(2, 2))), 0)
    return jnp.tanh(reflected(parameters["head"], x))


def diffwave_shapes() -> Any:
    block = {"time": layer_shapes(64, 512), "gate": layer_shapes(128, 64, 3), "out": layer_shapes(128, 64, 1)}
    return {"stem": layer_shapes(64, 1, 1), "blocks": [block] * 30, "head": [layer_shapes(n, 64, 1) for n in (64, 1)]}


def diffwave(parameters: Any, audio: Array, time: Array) -> Array:
    """The unconditional base model of Kong et al. (2021), from its embedding of time on."""
    x = jax.nn.relu(conv(parameters["stem"], audio))
    skips: Any = 0.0
    for index, block in enumerate(parameters["blocks"]):
        shift = time @ block["time"]["weight"].T + block["time"]["bias"]
        gate, signal = jnp.split(conv(block["gate"], x + shift[..., None], rhs_dilation=[2 ** (index % 10)]), 2, 1)
        residual, skip = jnp.split(conv(block["out"], jax.nn.sigmoid(gate) * jnp.tanh(signal)), 2, 1)
        x, skips = (x + residual) / 2**0.5, skips + skip
    hidden, last = parameters["head"]
    return conv(last, jax.nn.relu(conv(hidden, skips / len(parameters["blocks"]) ** 0.5)))


_ESRGAN_BLOCKS = 23


def esrgan_shapes() -> Any:
    """The layers of all blocks are stacked along their outputs."""
    dense = [layer_shapes(_ESRGAN_BLOCKS * (32 if i < 4 else 64), 64 + 32 * i, 3, 3) for i in range(5)]
    tail = [layer_shapes(n, 64, 3, 3) for n in (64, 64, 64, 64, 3)]
    return {"stem": layer_shapes(64, 3, 3, 3), "blocks": [dense] * 3, "tail": tail}


def esrgan(parameters: Any, x: Array) -> Array:
    """The generator of Wang et al. (2018), with its blocks in a `scan`."""

    def activated(x: Array) -> Array:
        return jnp.where(x > 0, x, 0.2 * x)

    def block(x: Array, dense_blocks: Any) -> tuple[Array, None]:
        y = x
        for *layers, last in dense_blocks:
            features = [y]
            for layer in layers:
                features.append(activated(conv(layer, jnp.concatenate(features, 1))))
            y += 0.2 * conv(last, jnp.concatenate(features, 1))
        return x + 0.2 * y, None

    blocks = jax.tree.map(lambda each: each.reshape(_ESRGAN_BLOCKS, -1, *each.shape[1:]), parameters["blocks"])
    trunk, *ups, hidden, last = parameters["tail"]
    x = conv(parameters["stem"], x)
    x += conv(trunk, lax.scan(block, x, blocks)[0])
    for layer in ups:
        x = activated(conv(layer, x.repeat(2, 2).repeat(2, 3)))
    return conv(last, activated(conv(hidden, x)))
