"""Judges whether two runs of a step agree.

Two right runs can differ by more than a result's own size: the gradient of a bias before a batch norm is pure rounding,
and a float16 gradient may underflow on either side. So neither side is the measure of the other. Each result is held
against a wider run, and is allowed a few times what rounding does to it on lax.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CLOSE = 0.01  # An error that always passes.
_FACTOR = 3
_NUDGE, _NUDGES = 2.0**-9, 3  # About one rounding to bfloat16.


@dataclass(frozen=True)
class Difference:
    """The errors are relative to the result's norm, or for integers the share that differs.

    If the two sides were close enough to need no wider run, `error` is from lax's result, and `lax_error` is None.
    """

    name: str
    error: float
    lax_error: float | None
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed


def differences(
    names: Sequence[str],
    ours: Sequence[jax.Array],
    arrays: Sequence[jax.Array],
    on_lax: Callable[[Sequence[jax.Array]], Sequence[jax.Array]],
    widened: Callable[[], Sequence[jax.Array]],
) -> tuple[Difference, ...]:
    """`ours` are the results for these `arrays`. The functions give lax's and those of a wider run."""
    got, theirs = _on_host(ours), _on_host(on_lax(arrays))
    direct = [_error(each, other, other) for each, other in zip(got, theirs, strict=True)]
    if all(each <= _CLOSE for each in direct):
        return tuple(Difference(*pair, None, _CLOSE) for pair in zip(names, direct, strict=True))
    wide, random, noises = _on_host(widened()), np.random.default_rng(0), np.zeros(len(names))
    # One run's error can be small by luck, above all in a scalar. So lax also runs on inputs that moved by a rounding.
    for _ in range(_NUDGES):
        moved = _on_host(on_lax([_nudged(each, random) for each in arrays]))
        noises = np.maximum(noises, [_error(*sides) for sides in zip(moved, wide, theirs, strict=True)])
    found = []
    for name, own, other, exact, noise, apart in zip(names, got, theirs, wide, noises, direct, strict=True):
        error, lax_error = _error(own, exact, other), _error(other, exact, other)
        allowed = max(_CLOSE, _FACTOR * max(lax_error, float(noise)), error * (apart <= _CLOSE))
        found.append(Difference(name, error, lax_error, allowed))
    return tuple(found)


def _on_host(results: Sequence[Any]) -> list[np.ndarray]:
    is_key = (jnp.issubdtype(each.dtype, jax.dtypes.prng_key) for each in results)
    return jax.device_get(
        [jax.random.key_data(each) if own else each for each, own in zip(results, is_key, strict=True)]
    )


def _error(got: np.ndarray, wanted: np.ndarray, on_lax: np.ndarray) -> float:
    """Elements count only where lax's result and the wanted one are finite."""
    if not jnp.issubdtype(got.dtype, jnp.inexact):
        return float(np.mean(got != wanted)) if got.size else 0.0
    got, wanted, on_lax = (each.astype(complex if each.dtype.kind == "c" else float) for each in (got, wanted, on_lax))
    counts = np.isfinite(wanted) & np.isfinite(on_lax)
    if not np.isfinite(got[counts]).all():
        return np.inf
    error, size = np.linalg.norm(got[counts] - wanted[counts]), np.linalg.norm(wanted[counts])
    return float(error / max(size, np.linalg.norm(got[counts]) * (size == 0))) if error else 0.0


def _nudged(array: jax.Array, random: np.random.Generator) -> jax.Array:
    """Scalars stay, since they are mostly counts and settings."""
    if not array.ndim or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    factors = 1 + _NUDGE * random.standard_normal(array.shape, np.float32)
    return jax.device_put((np.asarray(array) * factors).astype(array.dtype), array.sharding)
