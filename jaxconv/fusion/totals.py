"""The small arithmetic on sums that algebra.py writes. Each function takes its static settings first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.epilogue import Action, Sink
from jaxconv.fusion import frames
from jaxconv.fusion.calls import typed_like
from jaxconv.fusion.views import View
from jaxconv.ops.epilogue import drained


@dataclass(frozen=True)
class Axes:
    """Those of a pass's result, of which `instances` come before the batch, for sums in `dtype` over its pixels."""

    shape: tuple[int, ...]
    instances: int
    dtype: Any
    per_example: bool

    @property
    def kept(self) -> tuple[int, ...]:
        return (*range(self.instances + self.per_example), len(self.shape) - 1)

    @property
    def terms(self) -> int:
        return prod(self.shape[self.instances + self.per_example : -1])

    def keeps(self, frame: View) -> bool:
        return frames.varying(frame) <= set(self.kept)


def pixel_sum(settings: tuple[View, Axes, Action], value: jax.Array) -> jax.Array:
    frame, axes, action = settings
    reduce = partial(drained, Sink(action, 0, per_example=axes.per_example))
    for _ in range(axes.instances):
        reduce = jax.vmap(reduce)
    return reduce(frames.spread(frame, range(len(axes.shape)), value.astype(axes.dtype)))


def in_shape(settings: tuple[View, Axes], value: jax.Array) -> jax.Array:
    frame, axes = settings
    return frames.spread(frame, axes.kept, lax.convert_element_type(value, axes.dtype))


def finished(settings: tuple[View, Axes, Any], total: jax.Array) -> jax.Array:
    frame, axes, aval = settings
    return typed_like(frames.gathered(frame, axes.kept, total), aval)


def applied(operation: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    return operation(*arrays)


def shifted(base: jax.Array, shift: jax.Array, slope: jax.Array) -> jax.Array:
    return base + shift * slope


def over_examples(axes: Axes, totals: jax.Array) -> jax.Array:
    return totals.sum(axes.instances)


def times_terms(axes: Axes, constant: jax.Array) -> jax.Array:
    return constant * float(axes.terms)


def sum_of_squares(axes: Axes, moments: jax.Array) -> jax.Array:
    mean, variance = jnp.unstack(moments, axis=-2)
    return (variance + mean * mean) * float(axes.terms)


def shifted_moments(operation: Callable[..., jax.Array], moments: jax.Array, shift: jax.Array) -> jax.Array:
    mean, variance = jnp.unstack(moments, axis=-2)
    return jnp.stack([operation(mean, shift), variance], -2)
