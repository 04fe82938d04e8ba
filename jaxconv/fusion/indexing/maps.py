"""A *map* says where the pixels of a pass's x lie in the value that x is a copy of. Maps compose.

To follow a further kind of copy, give its indices in `Maps.before`, and those of its transpose in `Maps.after`.
"""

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
from jaxconv.ops.fills import ZERO

_LONGEST_AXIS = 2**25


@dataclass(frozen=True, eq=False)
class Map:
    """`frame` places the value in an image, whose first spatial axis is `first`.

    For each spatial axis, `sources` has the pixel of that image at each position of x, or ZERO. None moves nothing.
    `factors` tell how often it is repeated on the way.
    """

    frame: View
    first: int
    sources: tuple[np.ndarray | None, ...]
    factors: tuple[int, ...]

    @staticmethod
    def of(shape: tuple[int, ...], rank: int) -> "Map":
        return Map(View.of(shape), len(shape) - rank - 1, (None,) * rank, (1,) * rank)

    def taken(self, axis: int, indices: np.ndarray, size: int) -> "Map":
        """The map to `source`, if this one's value is `source.take(indices, axis)`, whose axis has this `size`."""
        if len(indices) > size and np.array_equal(indices, np.arange(len(indices)) // (len(indices) // size)):
            return self.repeated(axis, len(indices) // size)
        if np.array_equal(indices, np.arange(size)):
            return self
        factor = self._fastest(axis)
        if self.frame.axes[axis] != (factor,) or factor.size < self.frame.base_shape[factor.axis]:
            raise IrregularError
        return self._composed(factor, size, 1, indices)

    def repeated(self, axis: int, times: int) -> "Map":
        """Goes on to a value whose elements this one repeats along an axis, which may be part of the image's."""
        if times == 1:
            return self
        if (factor := self._fastest(axis)).size % times:
            raise IrregularError
        return self._composed(
            factor, factor.size // times, times, _positions(self.frame.base_shape[factor.axis]) // times
        )

    def reshaped(self, shape: tuple[int, ...]) -> "Map":
        return replace(self, frame=self.frame.reshape(shape))

    def _fastest(self, axis: int) -> Factor:
        """An axis of the value must end with neighbouring pixels of one spatial axis."""
        for factor in self.frame.axes[axis][-1:]:
            if factor.step == 1 and 0 <= factor.axis - self.first < len(self.sources):
                return factor
        raise IrregularError

    def _composed(self, factor: Factor, size: int, times: int, indices: np.ndarray) -> "Map":
        def changed(each: Factor) -> Factor:
            if each == factor:
                return each._replace(size=size)
            return each._replace(step=each.step // times) if each.axis == factor.axis else each

        axes = tuple(tuple(each for each in map(changed, axis) if each.size > 1) for axis in self.frame.axes)
        shape, sources, index = [*self.frame.base_shape], [*self.sources], factor.axis - self.first
        shape[factor.axis] = shape[factor.axis] // factor.size * size
        sources[index] = through(sources[index], indices)
        factors = tuple(each * times if at == index else each for at, each in enumerate(self.factors))
        return Map(replace(self.frame, axes=axes, base_shape=tuple(shape)), self.first, tuple(sources), factors)


def through(outer: np.ndarray | None, inner: np.ndarray) -> np.ndarray:
    """Composes two lists of indices."""
    return inner if outer is None else np.where(outer == ZERO, ZERO, inner[outer])


class Link(NamedTuple):
    """A value on the way from x. The values `between` it and the last lead nowhere else."""

    value: Any
    map: Map
    is_renaming: bool = False
    between: Sequence[Var] = ()


class Maps:
    """Each method takes a map across one equation or a few, or raises IrregularError."""

    def __init__(self, equations: Sequence[JaxprEqn], makers: Mapping[Var, JaxprEqn], readers: Readers) -> None:
        self._constants = Constants(makers)
        self._selections = Selections(equations, readers, self._constants)

    def before(self, known: Map, equation: JaxprEqn) -> Link:
        """From the equation's result to what that is a copy of."""
        name, given, value = name_of(equation), equation.params, equation.invars[0]
        if step := renaming(equation):
            return Link(value, replace(known, frame=step.back(known.frame)), is_renaming=True)
        if name == "convert_element_type":
            return Link(value, known, is_renaming=True)
        if name == "pad" and self._constants.is_zero(equation.invars[1]):
            return Link(value, _padded(known, given["padding_config"], shape_of(value)))
        if name == "broadcast_in_dim" and sorted(places := given["broadcast_dimensions"]) == [*places]:
            sizes = dict(zip(places, shape_of(value), strict=True))
            shrunk = _repeated(known, [sizes.get(axis, 1) for axis in range(len(known.frame.axes))])
            return Link(value, shrunk.reshaped(shape_of(value)))
        return _selected(known, self._selections.before(equation))

    def after(self, known: Map, equation: JaxprEqn, value: Var) -> Link:
        """From the equation's operand `value` to its result, if the equation is the gradient of a copy.

        The indices are the copy's own. A slice is the gradient of padding, and a sum that of a broadcast.
        """
        name, given, result = name_of(equation), equation.params, equation.outvars[0]
        if step := renaming(equation):
            return Link(result, replace(known, frame=step.forth(known.frame)), is_renaming=True)
        if name == "convert_element_type":
            return Link(result, known, is_renaming=True)
        if name == "pad" and value is equation.invars[0] and max(map(max, given["padding_config"])) <= 0:
            config = [(-low, -high, 0) for low, high, _ in given["padding_config"]]
            return Link(result, _padded(known, config, shape_of(result)))
        if name == "slice":
            steps = zip(given["start_indices"], given["strides"] or [1] * len(shape_of(value)), strict=True)
            return Link(result, _padded(known, [(start, 0, step - 1) for start, step in steps], shape_of(result)))
        if name == "reduce_sum":
            sizes = [1 if axis in given["axes"] else size for axis, size in enumerate(shape_of(value))]
            return Link(result, _repeated(known, sizes).reshaped(shape_of(result)))
        return _selected(known, self._selections.after(equation, value))


def _positions(size: int) -> np.ndarray:
    if size > _LONGEST_AXIS:
        raise IrregularError
    return np.arange(size, dtype=np.int32)


def _selected(known: Map, selection: Selection) -> Link:
    small, axis, indices, between = selection
    return Link(small, known.taken(axis, indices, shape_of(small)[axis]), between=between)


def _padded(known: Map, config: Any, shape: Sequence[int]) -> Map:
    """Goes on to the value of this shape, which `lax.pad` makes into the known one."""
    for axis, ((low, _, gap), size, large) in enumerate(zip(config, shape, known.frame.shape, strict=True)):
        if low or gap or size != large:
            indices, rest = np.divmod(_positions(large) - np.int64(low), gap + 1)
            known = known.taken(axis, np.where((rest == 0) & (indices >= 0) & (indices < size), indices, ZERO), size)
    return known


def _repeated(known: Map, sizes: list[int]) -> Map:
    """From the last axis on, because the fastest pixels must go first."""
    for axis, size in reversed([*enumerate(sizes)]):
        known = known.repeated(axis, known.frame.shape[axis] // size)
    return known
