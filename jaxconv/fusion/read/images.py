"""Finds the values that are linked to the image of a pass, and says which of their axes are pixels and channels."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.assign.graph import is_regular_pass
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of
from jaxconv.fusion.jaxprs.constants import Constants
from jaxconv.fusion.jaxprs.equations import Program, readers_of
from jaxconv.fusion.jaxprs.pointwise import is_pointwise
from jaxconv.fusion.jaxprs.primitives import Kind, name_of, row_of
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.primitives import KINDS, tensors_of

_KEEPING_AXES = frozenset(("concatenate", "pad", "slice", "split"))


class Image(NamedTuple):
    """`frame` places a value in an array [*instances, batch, *sizes, channels], like a `tensor` of the pass `place`."""

    frame: View
    place: JaxprEqn
    tensor: str

    @property
    def convolution(self) -> Convolution:
        return self.place.params["convolution"]

    @property
    def channel_axis(self) -> int:
        return len(self.frame.base_shape) - 1

    def whole(self, axis: int) -> int:
        return frames.whole_axis(self.frame, axis)

    def resized(self, shape: Sequence[int], order: Sequence[int] | None = None) -> "Image":
        """For a value of this shape, whose axes are those of this one in that order."""
        return self._replace(frame=frames.resized(self.frame.transpose(order) if order else self.frame, shape))


class Product(NamedTuple):
    """A `dot_general` that multiplies one `axis` of its operand `image` by a `matrix`, along that one's `inner` axis.

    The result has the image's axes in this `order`.
    """

    image: Any
    matrix: Any
    axis: int
    inner: int
    order: tuple[int, ...]

    @staticmethod
    def readings(equation: JaxprEqn) -> Iterator["Product"]:
        summed, shared = equation.params["dimension_numbers"]
        for own, other in ((0, 1), (1, 0)) if len(summed[0]) == 1 and not shared[0] else ():
            if type_of(matrix := equation.invars[other]).ndim == 2:
                image, axis = equation.invars[own], int(summed[own][0])
                free = [each for each in range(type_of(image).ndim) if each != axis]
                yield Product(image, matrix, axis, int(summed[other][0]), (*free, axis) if other else (axis, *free))


class Images(dict[Any, Image]):
    """A link is pointwise work, a renaming, a copy or a window that keeps the axes, or a product along one of them.

    A product along pixels counts only with a constant matrix, as any other is attention or the like.
    """

    def __init__(self, program: Program) -> None:
        self.readers = readers_of(*program)
        self.makers: dict[Any, JaxprEqn] = {each: own for own in program.equations for each in own.outvars}
        self.constants = Constants(self.makers, most_axes=2)
        for equation in (each for each in program.equations if each.primitive in KINDS and is_regular_pass(each)):
            for tensor, value in tensors_of(equation).items():
                if tensor != "w":
                    self.setdefault(value, Image(View.of(shape_of(value)), equation, tensor))
        todo = [*self]
        for value in todo:
            for equation in filter(None, (self.makers.get(value), *self.readers[value])):
                with suppress(IrregularError):
                    new = {other: image for other, image in self._across(equation, value) if other not in self}
                    self.update(new)
                    todo += new

    def _across(self, equation: JaxprEqn, value: Var) -> Iterator[tuple[Any, Image]]:
        image, name = self[value], name_of(equation)
        others = [each for each in (*equation.invars, *equation.outvars) if is_viewable(each) and each not in self]
        if not others:
            return
        if step := frames.renaming(equation):
            frame = (step.back if value in equation.outvars else step.forth)(image.frame)
            yield others[0], image._replace(frame=frame)
        elif is_pointwise(equation):
            yield from ((each, image) for each in others if shape_of(each) == shape_of(value))
        elif name in _KEEPING_AXES or row_of(equation).kind is Kind.WINDOW:
            yield from ((each, image.resized(shape_of(each))) for each in others if type_of(each).ndim)
        elif name == "dot_general":
            for product in Product.readings(equation):
                with suppress(IrregularError):
                    yield from self._across_product(product, equation.outvars[0], value)

    def _across_product(self, product: Product, result: Var, value: Var) -> Iterator[tuple[Var, Image]]:
        if value is product.image and is_viewable(result):
            other, own = result, self[value].resized(shape_of(result), product.order)
            axis = self[value].whole(product.axis)
        elif value is result and is_viewable(product.image):
            other, own = product.image, self[value].resized(shape_of(product.image), [*np.argsort(product.order)])
            axis = self[value].whole(product.order.index(product.axis))
        else:
            return
        is_pixels = len(own.convolution.mapped) < axis < own.channel_axis
        if axis == own.channel_axis or (is_pixels and self.constants.of(product.matrix) is not None):
            yield other, own
