"""Recognises padding and nearest upsampling by what they do to each axis, and likewise their transposes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.frames import renaming
from jaxconv.fusion.indexing.selections import Selection, Selections
from jaxconv.fusion.indexing.views import Factor, IrregularError, View
from jaxconv.fusion.jaxprs.atoms import shape_of
from jaxconv.fusion.jaxprs.constants import Constants
from jaxconv.fusion.jaxprs.equations import Readers
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.fills import ZERO, Fill


@dataclass(frozen=True)
class Copy:
    """A pass's x is a smaller tensor, with each pixel repeated `factors` times and then `padding` around it.

    The padding, and then the pass's own, has zeros but for the smaller tensor's pixels in `fills`.
    `frame` places a value of the program in that smaller tensor, whose first spatial axis is `first`.
    """

    frame: View
    first: int
    factors: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    fills: tuple[Fill, ...]

    @staticmethod
    def of(shape: tuple[int, ...], convolution: Convolution) -> "Copy":
        rank = len(convolution.axes)
        fills = convolution.fills or (Fill(),) * rank
        return Copy(View.of(shape), len(shape) - rank - 1, (1,) * rank, ((0, 0),) * rank, fills)

    def unpadded(self, axis: int, low: int, high: int, fill: Fill = Fill()) -> "Copy":  # noqa: B008
        """Goes on to the value without this padding. A crop is refused: the pass's own zeros would be pixels again."""
        if low == high == 0:
            return self
        factor, index = self._fastest(axis)
        if min(low, high) < 0 or self.frame.axes[axis] != (factor,) or factor.size < self.frame.base_shape[factor.axis]:
            raise IrregularError
        widths = tuple(
            old + new * self.factors[index] for old, new in zip(self.padding[index], (low, high), strict=True)
        )
        size, fills = factor.size - low - high, self.fills
        if (outer := fills[index]) or fill:
            before, after = (
                np.repeat(each, self.factors[index]) for each in (range(low), range(low + size, factor.size))
            )
            sides = [*outer.before, *before], [*after, *outer.after]
            sources = ([ZERO if at == ZERO else fill.source(at - low, size) for at in side] for side in sides)
            fills = _with(fills, index, Fill.of(*sources))
        return replace(self._resized(factor, size, 1), padding=_with(self.padding, index, widths), fills=fills)

    def shrunk(self, axis: int, times: int) -> "Copy":
        if times == 1:
            return self
        factor, index = self._fastest(axis)
        if factor.size % times:
            raise IrregularError
        factors = _with(self.factors, index, self.factors[index] * times)
        fill = Fill.of(*([at // times for at in side] for side in (self.fills[index].before, self.fills[index].after)))
        smaller = self._resized(factor, factor.size // times, times)
        return replace(smaller, factors=factors, fills=_with(self.fills, index, fill))

    def reshaped(self, shape: tuple[int, ...]) -> "Copy":
        return replace(self, frame=self.frame.reshape(shape))

    def _fastest(self, axis: int) -> tuple[Factor, int]:
        """An axis of the value must end with neighbouring pixels of one spatial axis."""
        for factor in self.frame.axes[axis][-1:]:
            if factor.step == 1 and 0 <= factor.axis - self.first < len(self.factors):
                return factor, factor.axis - self.first
        raise IrregularError

    def _resized(self, factor: Factor, size: int, times: int) -> "Copy":
        def changed(each: Factor) -> Factor:
            if each == factor:
                return each._replace(size=size)
            return each._replace(step=each.step // times) if each.axis == factor.axis else each

        axes = tuple(tuple(each for each in map(changed, axis) if each.size > 1) for axis in self.frame.axes)
        shape = _with(self.frame.base_shape, factor.axis, self.frame.base_shape[factor.axis] // factor.size * size)
        return replace(self, frame=replace(self.frame, axes=axes, base_shape=shape))


class Link(NamedTuple):
    """A value on the way to the smallest. The values `between` it and the last lead nowhere else."""

    value: Any
    copy: Copy
    is_renaming: bool = False
    between: Sequence[Var] = ()


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


class Copies:
    """Each method goes on from a value to a smaller one, or raises IrregularError."""

    def __init__(self, equations: Sequence[JaxprEqn], makers: Mapping[Var, JaxprEqn], readers: Readers) -> None:
        self._constants = Constants(makers)
        self._selections = Selections(equations, readers, self._constants)

    def before(self, copy: Copy, equation: JaxprEqn) -> Link:
        """From the equation's result to what that is a copy of."""
        name, given, value = name_of(equation), equation.params, equation.invars[0]
        if step := renaming(equation):
            return Link(value, replace(copy, frame=step.back(copy.frame)), is_renaming=True)
        if name == "pad" and self._constants.is_zero(equation.invars[1]):
            return Link(value, _unpadded(copy, given["padding_config"]))
        if name == "broadcast_in_dim" and sorted(places := given["broadcast_dimensions"]) == [*places]:
            sizes = dict(zip(places, shape_of(value), strict=True))
            shrunk = _shrunk_to(copy, [sizes.get(axis, 1) for axis in range(len(copy.frame.axes))])
            return Link(value, shrunk.reshaped(shape_of(value)))
        return _selected(copy, self._selections.before(equation))

    def after(self, copy: Copy, equation: JaxprEqn, value: Var) -> Link:
        """From the equation's operand `value` to its sum."""
        name, given, result = name_of(equation), equation.params, equation.outvars[0]
        if step := renaming(equation):
            return Link(result, replace(copy, frame=step.forth(copy.frame)), is_renaming=True)
        if name == "pad" and value is equation.invars[0]:
            return Link(result, _unpadded(copy, [(-low, -high, gap) for low, high, gap in given["padding_config"]]))
        if name == "slice":
            ends = zip(given["start_indices"], given["limit_indices"], shape_of(value), strict=True)
            gap = max(given["strides"] or [1]) - 1
            return Link(result, _unpadded(copy, [(start, size - limit, gap) for start, limit, size in ends]))
        if name == "reduce_sum":
            sizes = [1 if axis in given["axes"] else size for axis, size in enumerate(shape_of(value))]
            return Link(result, _shrunk_to(copy, sizes).reshaped(shape_of(result)))
        return _selected(copy, self._selections.after(equation, value))


def _selected(copy: Copy, selection: Selection) -> Link:
    """It is an upsampling, or else the small value must lie whole in the large one, with padding around it."""
    small, axis, indices, between = selection
    size, large = shape_of(small)[axis], len(indices)
    if large >= size and np.array_equal(indices, np.arange(large) // (large // size)):
        return Link(small, copy.shrunk(axis, large // size), between=between)
    starts = np.flatnonzero((indices[: max(0, large - size + 1)] == 0) & (indices[size - 1 :] == size - 1))
    for low in sorted(map(int, starts), key=lambda start: abs(2 * start + size - large))[:2]:
        if np.array_equal(indices[low : low + size], np.arange(size)):
            fill = Fill.of(indices[:low], indices[low + size :])
            return Link(small, copy.unpadded(axis, low, large - size - low, fill), between=between)
    raise IrregularError


def _unpadded(copy: Copy, config: Any) -> Copy:
    for axis, (low, high, gap) in enumerate(config):
        if gap:
            raise IrregularError
        copy = copy.unpadded(axis, int(low), int(high))
    return copy


def _shrunk_to(copy: Copy, sizes: list[int]) -> Copy:
    """From the last axis on, because the fastest pixels must go first."""
    for axis, size in reversed([*enumerate(sizes)]):
        copy = copy.shrunk(axis, copy.frame.shape[axis] // size)
    return copy
