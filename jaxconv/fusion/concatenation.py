"""The passes of a layer whose input is concatenated along channels, as one pass for each piece.

The forward results are added, which an epilogue does. Each piece's gradient can have an epilogue of its own.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv import planner
from jaxconv.fusion import frames
from jaxconv.fusion.calls import typed_like
from jaxconv.fusion.views import View, type_of
from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us
from jaxconv.layer import Layer, layer_epilogue
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.primitives import bind
from jaxconv.plan import UnservedError
from jaxconv.problem import ITEMSIZE, Pass

_MOST_PIECES = 3  # Each but the last rounds the sum so far once more.


@dataclass(frozen=True)
class Concatenated:
    """One pass. `pieces` are the frames of x's, and `outs` the types of the results."""

    kind: Pass
    convolution: Convolution
    pieces: tuple[View, ...]
    outs: tuple[Any, ...]

    def pays(self, equation: JaxprEqn, gpu: Gpu) -> bool:
        """The weight gradient goes by the forward pass's price, so that the whole x is made for both or for neither."""
        if self.convolution.groups > 1 or len(self.pieces) > _MOST_PIECES:
            return False
        whole = self.convolution.problem(self.kind, [*map(type_of, equation.invars)], self.outs[0].dtype)
        added = None
        if self.kind is not Pass.BACKWARD_DATA:
            whole = replace(whole, kind=Pass.FORWARD, out_dtype=whole.dtype)
            added = layer_epilogue(Layer(residual=whole.dtype), whole.dtype)
        copy_us = kernel_us(0, 2 * whole.instances * whole.elements("x") * ITEMSIZE[whole.dtype])
        pieces = (
            replace(whole, channels=piece.base_shape[-1], epilogue=added if index else None)
            for index, piece in enumerate(self.pieces)
        )
        with suppress(UnservedError):
            pieces_us = sum(planner.cheapest(each, gpu).cost_us for each in pieces)
            return pieces_us < planner.cheapest(whole, gpu).cost_us + copy_us
        return False

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        """Where x is an operand, it comes in its pieces, as the program has them."""
        *firsts, second = operands
        every, ends = range(len(self.pieces[0].base_shape)), accumulate(each.base_shape[-1] for each in self.pieces)
        seconds = [
            second if self.kind is Pass.BACKWARD_WEIGHT else lax.slice_in_dim(second, start, end, axis=second.ndim - 2)
            for start, end in pairwise([0, *ends])
        ]
        if self.kind is Pass.BACKWARD_DATA:
            firsts *= len(self.pieces)
        else:
            firsts = [frames.spread(piece, every, each) for piece, each in zip(self.pieces, firsts, strict=True)]
        dtype = self.outs[0].dtype
        results = [bind(self.kind, self.convolution, dtype, *pair) for pair in zip(firsts, seconds, strict=True)]
        if self.kind is Pass.BACKWARD_DATA:
            results = [frames.gathered(piece, every, each) for piece, each in zip(self.pieces, results, strict=True)]
        elif self.kind is Pass.FORWARD:
            results = [sum(results[1:], results[0])]
        else:
            results = [lax.concatenate(results, results[0].ndim - 2)]
        return [typed_like(*pair) for pair in zip(results, self.outs, strict=True)]
