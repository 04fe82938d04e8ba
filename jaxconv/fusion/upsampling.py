"""The passes of a layer, on its input as that was before zero padding and nearest upsampling.

Zeros become the pass's own padding. A unit-stride layer after upsampling is a transposed layer whose stride is the
factor, and whose taps are sums of the filter's: for a factor of 2 and 3x3 taps, that is 2.25 times fewer products.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv import planner
from jaxconv.fusion import frames
from jaxconv.fusion.calls import typed_like
from jaxconv.fusion.copies import Copy
from jaxconv.fusion.views import type_of
from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.epilogue import wide
from jaxconv.ops.folding import swap_filter
from jaxconv.ops.primitives import bind
from jaxconv.plan import UnservedError
from jaxconv.problem import ITEMSIZE, Axis, Pass


@dataclass(frozen=True)
class Upsampled:
    """One pass of a layer whose x is a copy. Its result has the type `out`."""

    kind: Pass
    convolution: Convolution
    copy: Copy
    out: Any

    @property
    def is_upsampled(self) -> bool:
        return prod(self.copy.factors) > 1

    @property
    def padded(self) -> Convolution:
        """The layer with the zeros as its own padding."""
        axes = (
            replace(axis, size=axis.size - low - high, low=axis.low + low, high=axis.high + high)
            for axis, (low, high) in zip(self.convolution.axes, self.copy.padding, strict=True)
        )
        return replace(self.convolution, axes=tuple(axes))

    @property
    def transposed(self) -> Convolution:
        """The strided layer that takes this one's y to the small x."""

        def strided(axis: Axis, factor: int) -> Axis:
            taps, dilation = (axis.taps, axis.dilation) if factor == 1 else (axis.reach + factor, 1)
            return Axis(axis.out, taps, factor, dilation, axis.reach - axis.low).giving(axis.size // factor)

        return replace(self.convolution, axes=tuple(map(strided, self.padded.axes, self.copy.factors)))

    def pays(self, equation: JaxprEqn, gpu: Gpu) -> bool:
        """It prices the forward pass, so all passes of a layer get the same answer and none needs the large x."""
        if not self.is_upsampled:
            return True
        pairs = zip(self.convolution.axes, self.copy.factors, strict=True)
        if any(axis.stride > 1 or 1 < factor < min(axis.dilation, axis.reach) for axis, factor in pairs):
            return False
        own = self.convolution.problem(self.kind, [*map(type_of, equation.invars)], self.out.dtype)
        old = replace(own, kind=Pass.FORWARD, axes=self.padded.axes, out_dtype=own.dtype)
        new = replace(
            old, kind=Pass.BACKWARD_DATA, axes=self.transposed.axes, channels=old.features, features=old.channels
        )
        copy_us = kernel_us(0, old.instances * old.elements("x") * ITEMSIZE[old.dtype])
        with suppress(UnservedError):
            return planner.cheapest(new, gpu).cost_us < planner.cheapest(old, gpu).cost_us + copy_us
        return False

    def run(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """The small x is as the program has it."""
        frame, dtype = self.copy.frame, self.out.dtype
        every = range(len(frame.base_shape))
        if self.kind is not Pass.BACKWARD_DATA:
            first = frames.spread(frame, every, first)
        if not self.is_upsampled:
            result = bind(self.kind, self.padded, dtype, first, second)
        elif self.kind is Pass.BACKWARD_WEIGHT:
            summed = bind(self.kind, self.transposed, wide(first.dtype, dtype), second, first)
            like = jax.typeof(summed).update(shape=self.out.shape)
            (result,) = jax.linear_transpose(self._summed_taps, like)(summed)
        else:
            kind = Pass.FORWARD if self.kind is Pass.BACKWARD_DATA else Pass.BACKWARD_DATA
            taps = self._summed_taps(second.astype(wide(second.dtype))).astype(second.dtype)
            result = bind(kind, self.transposed, dtype, first, taps)
        return typed_like(
            frames.gathered(frame, every, result) if self.kind is Pass.BACKWARD_DATA else result, self.out
        )

    def _summed_taps(self, w: jax.Array) -> jax.Array:
        """The filter of the strided layer."""
        for index, (axis, factor) in enumerate(zip(self.convolution.axes, self.copy.factors, strict=True)):
            w = lax.rev(w, [at := len(self.convolution.mapped) + index])
            if factor > 1:
                w = _sum_of_shifts(w, at, factor, axis.dilation)
        return swap_filter(w, self.convolution.groups)


def _sum_of_shifts(w: jax.Array, axis: int, count: int, dilation: int) -> jax.Array:
    def shifted(shift: int) -> jax.Array:
        config = [(shift, count - 1 - shift, dilation - 1) if each == axis else (0, 0, 0) for each in range(w.ndim)]
        return lax.pad(w, jnp.zeros((), w.dtype), config)

    return sum(map(shifted, range(1, count)), shifted(0))
