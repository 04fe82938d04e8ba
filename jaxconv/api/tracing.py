"""Traces a user's function on arguments of any kind, for `explain` and `autotune`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Arrays may be `jax.ShapeDtypeStruct`s, and other leaves are passed as they are. nnx modules are not changed."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    array_types = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def call(traced: dict[int, Any]) -> list[jax.Array]:
        fn, args, kwargs = jax.tree.unflatten(tree, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        # A training step in nnx gives its results by changing its arguments.
        results = jax.tree.leaves((fn(*args, **kwargs), fn, args, kwargs))
        return [leaf for leaf in results if isinstance(leaf, jax.core.Tracer)]

    return jax.jit(call).trace(arrays)
