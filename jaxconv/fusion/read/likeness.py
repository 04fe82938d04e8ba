"""Writes an operation that is a convolution under another name as one of our passes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Var

from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import View
from jaxconv.ops.convolution import Convolution, Options
from jaxconv.ops.division import Division
from jaxconv.ops.mesh import varying_alike
from jaxconv.ops.policies import saveable
from jaxconv.ops.primitives import bind
from jaxconv.problem import Axis, Pass, Problem

EXACT = (lax.Precision.HIGHEST,) * 2  # For what XLA would not round to TF32.


@dataclass(frozen=True)
class Likeness:
    """The pass of a `kind` that gives a value of the type `out`. `frames` place the program's images in its own.

    Those are the first operand and then the result, or the second operand of a weight gradient.
    """

    kind: Pass
    convolution: Convolution
    frames: tuple[View, View]
    out: Any

    def operands(self, dtype: Any) -> list[Any]:
        """The types of the pass's."""
        x, y = (each.base_shape for each in self.frames[:: -1 if self.kind is Pass.BACKWARD_DATA else 1])
        w = (*(each.taps for each in self.convolution.axes), x[-1] // self.convolution.groups, y[-1])
        return [jax.ShapeDtypeStruct({"x": x, "w": w, "y": y}[each], dtype) for each in self.kind.operands]

    def problem(self, dtype: Any) -> Problem:
        return self.convolution.problem(self.kind, self.operands(dtype), self.out.dtype)

    def entered(self, image: jax.Array, index: int = 0) -> jax.Array:
        return frames.spread(self.frames[index], range(len(self.frames[index].base_shape)), image)

    def bound(self, first: jax.Array, second: jax.Array, out_dtype: Any = None) -> jax.Array:
        return saveable(bind(self.kind, self.convolution, out_dtype or self.out.dtype, *varying_alike([first, second])))

    def left(self, result: jax.Array) -> jax.Array:
        return frames.gathered(self.frames[1], range(result.ndim), result)


class Offer(NamedTuple):
    """`run(settings, *operands)` gives the `result` in the place of the equation that did, if its price is right."""

    likeness: Likeness
    run: Any
    settings: Any
    operands: list[Any]
    result: Var
    xla_us: float


def convolution_of(linked: Convolution, axes: list[Axis], groups: int, precision: Any, options: Options) -> Convolution:
    division = Division((1,) * len(axes), has_one_axis=linked.division.has_one_axis)
    return Convolution(tuple(axes), groups, precision, options, division=division)
