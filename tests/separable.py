"""Exact answers for layers too large for the oracle.

If each tensor is an outer product of one factor for its batch and channels and one for each spatial axis, so is each
result, and the oracle gives its factors. With small integers in them every sum is exact, so every element is compared
for equality, on the device.
"""

from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from tests import card, oracle


@partial(jax.jit, static_argnums=(1, 2))
def expand(factors, spec, dtype):
    """The outer product, with its axes where `spec` wants them."""
    product = factors[0]
    for factor in factors[1:]:
        product = product[..., None] * factor
    return product.transpose(np.argsort(spec)).astype(dtype)


@partial(jax.jit, static_argnums=2)
def wrong_share(result, factors, spec):
    return jnp.mean(result != expand(factors, spec, result.dtype), dtype=jnp.float32)


def factored(layer, seed=0):
    """The factors of (lhs, rhs, cotangent), and those of (result, lhs's gradient, rhs's gradient)."""
    random = np.random.default_rng(seed)
    lhs_spec, rhs_spec, _ = layer.specs
    counts = dict(zip(("feature_group_count", "batch_group_count"), layer.group_counts, strict=True))
    parts = [
        oracle.Layer(
            *(
                tuple(shape[i] for i in spec[:2])
                for shape, spec in ((layer.lhs_shape, lhs_spec), (layer.rhs_shape, rhs_spec))
            ),
            counts,
        )
    ]
    for i in range(layer.rank):
        size, taps, stride, spread, dilation, low, outputs = layer.axis(i)
        high = (outputs - 1) * stride + (taps - 1) * dilation - (size - 1) * spread - low
        steps = {"window_strides": (stride,), "lhs_dilation": (spread,), "rhs_dilation": (dilation,)}
        parts.append(oracle.Layer((1, 1, size), (1, 1, taps), steps | {"padding": [(low, high)]}))

    inputs, results = [], []
    for part in parts:
        # The magnitudes differ, so that a sum of two or four terms is seldom zero.
        drawn = [
            random.choice([-2, -1, 1, 2], p=[0.1, 0.4, 0.4, 0.1], size=shape)
            for shape in (part.lhs_shape, part.rhs_shape, part.out_shape)
        ]
        for collected, tensors in ((inputs, drawn), (results, oracle.passes(part, *drawn))):
            collected.append([np.float32(each[0, 0] if part.rank else each) for each in tensors])
    return list(zip(*inputs, strict=True)), list(zip(*results, strict=True))


def require_memory(layer, dtype):
    """For the images, and a workspace or a copy as large again. XLA needs some of that as it compiles."""
    card.require_memory(2 * jnp.dtype(dtype).itemsize * (prod(layer.lhs_shape) + prod(layer.out_shape)))


def check(layer, dtype, kind, run):
    """Asserts that `run(lhs, rhs, cotangent)` gives one pass exactly. The input that the pass does not read is None."""
    inputs, results = factored(layer)
    dtypes = (dtype, dtype, layer.given.get("preferred_element_type") or dtype)
    tensors = zip("xwy", inputs, layer.specs, dtypes, strict=True)
    result = run(*(expand(*rest) if tensor in kind.operands else None for tensor, *rest in tensors))
    place = "xwy".index(kind.result)
    assert result.shape == (layer.lhs_shape, layer.rhs_shape, layer.out_shape)[place]
    assert result.dtype == dtypes[place]
    assert wrong_share(result, results["yxw".index(kind.result)], layer.specs[place]) == 0, kind
