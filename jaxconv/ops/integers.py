"""What no kernel serves of integers on CUDA, as a matrix product a tap. XLA is wrong for some grouped int8 layers."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.ops.folding import swap_filter
from jaxconv.problem import Pass, Problem


def run_integers(problem: Problem, source: jax.Array, w: jax.Array) -> jax.Array:
    """Integers have no gradient, so the pass is a forward one or, for a transposed layer, backward-data."""
    axes, outs = problem.axes, problem.shape(problem.kind.result)[1:-1]
    if problem.kind is Pass.FORWARD:
        padding, strides = [(axis.low, axis.high, 0) for axis in axes], [axis.stride for axis in axes]
    else:
        padding, strides = [(*axis.transposed_padding, axis.stride - 1) for axis in axes], [1] * len(axes)
        w = lax.rev(swap_filter(w, problem.groups), range(1, 1 + len(axes)))
    # Sums wrap around alike at any width.
    wide = jnp.dtype(problem.out_dtype)
    if wide.itemsize < 4 or (problem.dtype, problem.out_dtype) == ("int8", "float32"):
        wide = jnp.dtype(jnp.int32)
    source = lax.pad(source.astype(wide), jnp.zeros((), wide), [(0, 0, 0), (0, 0, 0), *padding, (0, 0, 0)])
    source = source.reshape(*source.shape[:-1], problem.groups, -1)
    w = w.astype(wide).reshape(problem.instances, problem.taps, source.shape[-1], problem.groups, -1)

    def add_tap(tap: jax.Array, total: jax.Array) -> jax.Array:
        seen = source
        for i, place in enumerate(jnp.unravel_index(tap, [axis.taps for axis in axes])):
            seen = lax.dynamic_slice_in_dim(seen, place * axes[i].dilation, (outs[i] - 1) * strides[i] + 1, 2 + i)
            seen = lax.slice_in_dim(seen, 0, None, strides[i], 2 + i)
        return total + jnp.einsum("i...gc,icgf->i...gf", seen, w[:, tap])

    zeros = jnp.zeros((problem.instances, problem.batch, *outs, *w.shape[-2:]), wide)
    total = lax.fori_loop(0, problem.taps, add_tap, zeros)
    if problem.dtype == problem.out_dtype == "int8":
        total = total.clip(-128, 127)
    return total.reshape(*total.shape[:-2], -1).astype(problem.out_dtype)
