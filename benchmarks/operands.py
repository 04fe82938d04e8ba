"""Normal values for timing. On those, tensor cores draw more power and run slower than on integers."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp


def normal_operands(sets: Sequence[Sequence[jax.ShapeDtypeStruct]]) -> Iterator[list[jax.Array]]:
    """Each set in turn. All compiling is done before this returns, and so before a trace starts."""
    pool = jax.random.normal(
        jax.random.key(0, impl="rbg"), (max(like.size for each in sets for like in each),), jnp.float32
    )
    with ThreadPoolExecutor() as threads:
        makers = list(threads.map(lambda each: jax.jit(partial(_cut, each)).lower(pool).compile(), sets))
    return (jax.block_until_ready(make(pool)) for make in makers)


def _cut(shapes: Sequence[jax.ShapeDtypeStruct], pool: jax.Array) -> list[jax.Array]:
    return [pool[: like.size].reshape(like.shape).astype(like.dtype) for like in shapes]
