"""Runs our primitives on a mesh, of which their own rules know nothing."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def devices_of(aval: Any) -> int:
    """Those among which XLA will divide an array, as far as its type says."""
    mesh = aval.sharding.mesh
    return prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def on_mesh(run: Callable[..., Any], operands: Sequence[Any], out_sharding: Any) -> Any:
    """Leaves a mesh's explicit axes to the partitioner. In shard_map, all operands get the same varying axes."""
    arrays = [jnp.asarray(operand) for operand in operands]
    if explicit := jax.tree.leaves(out_sharding)[0].mesh.explicit_axes:
        # Under vmap, JAX cannot reshard the gradient of an array that is on no mesh. A product puts it on this one.
        arrays = [each * jnp.ones((), each.dtype) if jax.typeof(each).sharding.mesh.empty else each for each in arrays]
        run = jax.sharding.auto_axes(run, axes=explicit, out_sharding=out_sharding)
    return run(*varying_alike(arrays))


def varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """A `vmap` with `spmd_axis_name` makes only the mapped ones vary, so the batching rules need this too."""
    varying = frozenset().union(*(jax.typeof(array).mat.varying for array in arrays))

    def varied(array: jax.Array) -> jax.Array:
        missing = varying - jax.typeof(array).mat.varying
        return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array

    return [*map(varied, arrays)]
