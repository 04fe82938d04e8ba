"""Operations for the random programs, whose results a sweep can store pooled, padded or cropped."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _made(program, x):
    """By a sweep or by an epilogue. Ties are common after a ReLU."""
    y = program.convolution(x, spread=2 if x.size < 300 else 1)
    y = program.chance.choice([program.norm, program.norm, program.affine])(y)
    return jnp.maximum(y, 0) if program.chance.random() < 0.4 else program.activation(y)


def _on_pixels(program, draw, other):
    return [draw() if axis in program.pixel_axes else other for axis in range(program.rank + 2)]


def pooled(program, x):
    chance, y = program.chance, _made(program, x)
    program.values.append(y)
    window, strides = (_on_pixels(program, lambda: chance.randint(1, 3), 1) for _ in "ab")
    widths = [(chance.randrange(taps), taps - 1) for taps in window]
    worst, extreme = chance.choice([(-np.inf, lax.max), (-np.inf, lax.max), (np.inf, lax.min)])
    if chance.random() < 0.4:
        return lax.reduce_window(jnp.pad(y, widths), worst, extreme, window, strides, "VALID")
    return lax.reduce_window(y, worst, extreme, window, strides, widths)


def met_by_its_maximum(program, x):
    y, window = _made(program, x), _on_pixels(program, lambda: 2, 1)
    largest = lax.reduce_window(y, -np.inf, lax.max, window, [1] * y.ndim, "SAME")
    return y * jnp.exp(y - largest)


def padded(program, x):
    chance, y = program.chance, _made(program, x)
    widths = _on_pixels(program, lambda: (chance.randint(0, 2), chance.randint(0, 2)), (0, 0))
    z = program.convolution(jnp.pad(y, widths, chance.choice(["constant", "wrap", "reflect", "edge"])), "VALID")
    return z + y.mean() if chance.random() < 0.3 else z


def cropped(program, x):
    chance, y = program.chance, _made(program, x)
    axis = chance.choice([0, *program.pixel_axes, program.channel_axis])
    if y.shape[axis] < 2:
        return y
    first, second = jnp.split(y, [chance.randint(1, y.shape[axis] - 1)], axis)
    inner = y[tuple(slice(size > 2 and at in program.pixel_axes, None) for at, size in enumerate(y.shape))]
    parts = chance.choice([(first, second), (second,), (inner,), (inner, y), (first, y, second)])
    results = [program.convolution(chance.choice([each, each, jnp.sin(each)])) for each in parts]
    return results[0] + sum(each.mean() for each in results[1:])


def shuffled(program, x):
    y, at, axis = _made(program, x), program.channel_axis, program.chance.choice(program.pixel_axes)
    if y.shape[at] % 2 or y.size > 1500:
        return y
    halves = jnp.stack([lax.slice_in_dim(y, start, None, 2, at) for start in (0, 1)], axis + 1)
    return program.convolution(lax.collapse(halves, axis, axis + 2))


def gated_depthwise(program, x):
    """As in NAFNet."""
    y = program.convolution(x, changed=lambda w: w)
    taps, image = (*(2,) * program.rank, 1, program.channels), (0, program.channel_axis, *program.pixel_axes)
    numbers = lax.ConvDimensionNumbers(image, (program.rank + 1, program.rank, *range(program.rank)), image)
    w, ones = program.parameter(taps, 0.5), (1,) * program.rank
    y = lax.conv_general_dilated(y, w, ones, "SAME", ones, ones, numbers, program.channels)
    first, second = jnp.split(y, 2, program.channel_axis)
    return program.convolution(first * jnp.tanh(second))


def frozen_norm(program, x):
    """Its parameters are constants that all types hold exactly. It is written as Flax or as Keras does."""
    y, draw = program.convolution(x), np.random.default_rng(program.chance.randrange(99)).integers
    shape = [size if axis == program.channel_axis else 1 for axis, size in enumerate(y.shape)]
    dtype = jnp.promote_types(y.dtype, program.chance.choice([y.dtype, "float32"]))
    mean, variance, scale = (jnp.asarray((draw(1, 9, shape) / 4).astype(dtype)) for _ in range(3))
    factor = lax.rsqrt(variance + 0.125) * scale
    z = (y - mean) * factor if program.chance.random() < 0.5 else y * factor + (scale - mean * factor)
    return program.activation(z.astype(y.dtype))


def pyramid(program, x):
    """Nearest upsampling that no pass reads."""
    y = _made(program, x)
    factors = _on_pixels(program, lambda: program.chance.choice([1, 2, 3, 1.5]) if y.size < 500 else 1, 1)
    large = jax.image.resize(y, [int(size * each) for size, each in zip(y.shape, factors, strict=True)], "nearest")
    return program.joined(program.activation(program.affine(large)))


STORES = {
    pyramid: 6,
    pooled: 14,
    met_by_its_maximum: 3,
    padded: 10,
    cropped: 10,
    shuffled: 3,
    gated_depthwise: 4,
    frozen_norm: 8,
}
