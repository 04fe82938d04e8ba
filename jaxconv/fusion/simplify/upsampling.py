"""The passes of a layer, on its input as that was before padding and nearest upsampling.

The padding becomes the pass's own. A unit-stride layer after upsampling is a transposed layer whose stride is the
factor, and whose taps are sums of the filter's: for a factor of 2 and 3x3 taps, that is 2.25 times fewer products.

Rounding those sums to 16 bits must be the filter's only rounding, so they are taken of the float32 parameter that the
program casts. They are scaled down, so that they stay within the range of the taps, and the result is scaled up again.
float16 has no room for that: its small taps would underflow.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv.costs import Costs, Decision
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.copies import Copy
from jaxconv.fusion.indexing.views import IrregularError
from jaxconv.fusion.jaxprs.atoms import type_of
from jaxconv.fusion.jaxprs.splicing import typed_like
from jaxconv.kernels.geometry import ceil_div
from jaxconv.ops.borders import check_strips_pay
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.fills import Fill, filled, folded
from jaxconv.ops.folding import swap_filter
from jaxconv.ops.primitives import bind
from jaxconv.ops.widths import wide
from jaxconv.plan import UnservedError, require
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
    def terms(self) -> int:
        """The most taps of the filter that become one."""
        pairs = zip(self.convolution.axes, self.copy.factors, strict=True)
        return prod(min(axis.taps, ceil_div(factor, axis.dilation)) for axis, factor in pairs)

    @property
    def padded(self) -> Convolution:
        """The layer with the padding as its own."""
        return replace(self.convolution, axes=self.copy.axes, fills=self.copy.fills * any(self.copy.fills))

    @property
    def small_fills(self) -> tuple[Fill, ...]:
        """Those of the small x, whose upsampling has the same padding as far as the layer reads it, if any have."""

        def small(axis: Axis, factor: int, fill: Fill) -> Fill:
            sides = range(-1, -axis.low - 1, -1), range(axis.size, axis.size + axis.giving(axis.out).high)
            before, after = ([fill.source(at, axis.size) for at in side] for side in sides)
            if any(side[at] != side[at - at % factor] for side in (before, after) for at in range(len(side))):
                raise IrregularError
            return Fill.of(before[::factor][::-1], after[::factor])

        triples = zip(self.padded.axes, self.copy.factors, self.copy.fills, strict=True)
        return tuple(small(axis, factor, fill) if fill else fill for axis, factor, fill in triples)

    @property
    def transposed(self) -> Convolution:
        """The strided layer that takes this one's y to the small x."""

        def strided(axis: Axis, factor: int, fill: Fill) -> Axis:
            taps, dilation = (axis.taps, axis.dilation) if factor == 1 else (axis.reach + factor, 1)
            low, size = axis.low - factor * len(fill.before), axis.size // factor + len(fill.before) + len(fill.after)
            return Axis(axis.out, taps, factor, dilation, axis.reach - low).giving(size)

        axes = tuple(map(strided, self.padded.axes, self.copy.factors, self.small_fills))
        return replace(self.convolution, axes=axes, fills=(), division=self.convolution.division.swapped)

    def check_pays(self, equation: JaxprEqn, costs: Costs) -> None:
        """It prices the forward pass, so all passes of a layer get the same answer and none needs the large x."""
        own = self.convolution.problem(self.kind, [*map(type_of, equation.invars)], self.out.dtype)
        old = replace(own, kind=Pass.FORWARD, out_dtype=own.dtype)
        copy_us = costs.copy_us(old.instances * old.elements("x") * ITEMSIZE[old.dtype])
        if not self.is_upsampled:
            if self.padded.fills:
                check_strips_pay(replace(own, axes=self.padded.axes), self.padded, costs)
            # The fastest kernels take padding only up to some width.
            elif any(max(abs(axis.low), abs(axis.high)) > axis.reach for axis in self.padded.axes):
                ours_us = costs.call_us(replace(old, axes=self.padded.axes))
                costs.check_pays(Decision.PADDING, ours_us, costs.call_us(old) + 2 * copy_us)
            return
        for axis, factor in zip(self.convolution.axes, self.copy.factors, strict=True):
            require(axis.stride == 1, "the layer after the upsampling has a stride")
            require(not 1 < factor < min(axis.dilation, axis.reach), "the layer's dilation exceeds the upsampling")
        old = replace(old, axes=self.padded.axes)
        try:
            axes = self.transposed.axes
        except IrregularError:
            raise UnservedError("the padding is not that of whole upsampled pixels") from None
        new = replace(old, kind=Pass.BACKWARD_DATA, channels=old.features, features=old.channels, axes=axes)
        # XLA reads the wide filter, and writes the sums transposed. The weight gradient goes the other way.
        taps_bytes = old.elements("w") * ITEMSIZE[old.sum_dtype] + new.elements("w") * ITEMSIZE[old.dtype]
        taps_us = costs.copy_us(old.instances * taps_bytes)
        costs.check_pays(Decision.UPSAMPLING, costs.call_us(new) + taps_us, costs.call_us(old) + copy_us)

    def run(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """The small x is as the program has it. A filter whose taps are summed is wide."""
        frame, dtype = self.copy.frame, self.out.dtype
        every = range(len(frame.base_shape))
        fills = self.small_fills if self.is_upsampled else ()
        if self.kind is not Pass.BACKWARD_DATA:
            first = filled(frames.spread(frame, every, first), fills)
        if not self.is_upsampled:
            result = bind(self.kind, self.padded, dtype, first, second)
        elif self.kind is Pass.BACKWARD_WEIGHT:
            summed = bind(self.kind, self.transposed, wide(first.dtype, dtype), second, first)
            like = jax.typeof(summed).update(shape=self.out.shape)
            (result,) = jax.linear_transpose(self._summed_taps, like)(summed)
        else:
            kind = Pass.FORWARD if self.kind is Pass.BACKWARD_DATA else Pass.BACKWARD_DATA
            if (scale := 2 ** (self.terms - 1).bit_length()) == 1:
                result = bind(kind, self.transposed, dtype, first, self._summed_taps(second))
            else:
                taps = self._summed_taps(second * (1 / scale)).astype(first.dtype)
                result = bind(kind, *self.transposed.unfinished(dtype, first.dtype), first, taps) * float(scale)
        return typed_like(
            frames.gathered(frame, every, folded(result, fills)) if self.kind is Pass.BACKWARD_DATA else result,
            self.out,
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
