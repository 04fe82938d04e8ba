"""Sees through reshapes, transposes and reversals, which only rename the elements of an array."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of
from jaxconv.fusion.jaxprs.primitives import RENAMINGS, name_of


class Factor(NamedTuple):
    """`size` positions along an axis of the base, `step` apart."""

    axis: int
    step: int
    size: int
    is_flipped: bool = False


Axes = tuple[tuple[Factor, ...], ...]


class IrregularError(Exception):
    """A reshape cuts across the axes of its operand, as from [6, 4] to [4, 6]."""


@dataclass(frozen=True)
class View:
    """The elements of a base array, in another shape and order. Each axis is some factors, the slowest first.

    Axes of size 1 have no factor, so `is_reversed` tells whether an odd number of reversals led here. `most_axes` is
    the most that any view on the way had.
    """

    base_shape: tuple[int, ...]
    axes: Axes
    most_axes: int
    is_reversed: bool = False

    @staticmethod
    def of(shape: Sequence[int]) -> "View":
        axes = tuple((Factor(axis, 1, size),) * (size > 1) for axis, size in enumerate(shape))
        return View(tuple(shape), axes, len(shape))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple([prod([factor.size for factor in axis]) for axis in self.axes])

    @property
    def factors(self) -> tuple[Factor, ...]:
        """Those of all axes, with neighbours joined where they were neighbours in the base."""
        return _joined(self.axes)

    def with_axes(self, axes: Axes) -> "View":
        return View(self.base_shape, axes, self.most_axes, self.is_reversed)

    def transpose(self, order: Sequence[int]) -> "View":
        return self.with_axes(tuple([self.axes[axis] for axis in order]))

    def flip(self, axes: Sequence[int]) -> "View":
        flipped = (
            tuple(Factor(*factor[:3], not factor.is_flipped) for factor in axis) if index in axes else axis
            for index, axis in enumerate(self.axes)
        )
        return View(self.base_shape, tuple(flipped), self.most_axes, not self.is_reversed)

    def reshape(self, shape: Sequence[int]) -> "View":
        axes = _divided(self.factors, tuple(shape))
        return View(self.base_shape, axes, max(self.most_axes, len(axes)), self.is_reversed)

    def is_copy(self, order: Sequence[int]) -> bool:
        """Whether it must be copied from a base whose axes lie in memory in this order."""
        places = [(order.index(factor.axis), -factor.step) for factor in self.factors]
        return places != sorted(places) or any(factor.is_flipped for factor in self.factors)

    def whole_counts(self, axis: int) -> list[int]:
        """The sizes of those leading parts of an axis that are whole axes of the base, as mapped axes are."""
        counts = [1]
        for factor in self.axes[axis]:
            if factor.size < self.base_shape[factor.axis]:
                break
            counts.append(counts[-1] * factor.size)
        return counts

    def taken(self, base: jax.Array) -> jax.Array:
        """The view of this base, by the fewest operations."""
        split, flipped, order = self._steps()
        if flipped or order != sorted(order):
            base = lax.transpose(flip(base.reshape(split), flipped), order)
        return base.reshape(self.shape)

    def undone(self, array: jax.Array) -> jax.Array:
        """The base of which `array` is this view."""
        split, flipped, order = self._steps()
        if flipped or order != sorted(order):
            array = flip(lax.transpose(array.reshape([split[axis] for axis in order]), np.argsort(order)), flipped)
        return array.reshape(self.base_shape)

    def _steps(self) -> tuple[list[int], list[int], list[int]]:
        """The base's shape with its factors apart, which of those are flipped, and their order in the view."""
        in_base = sorted(self.factors, key=lambda factor: (factor.axis, -factor.step))
        flipped = [index for index, factor in enumerate(in_base) if factor.is_flipped]
        return [factor.size for factor in in_base], flipped, [*map(in_base.index, self.factors)]


@lru_cache(maxsize=4096)
def _joined(axes: Axes) -> tuple[Factor, ...]:
    joined: list[Factor] = []
    for factor in (factor for axis in axes for factor in axis):
        if joined and joined[-1] == factor._replace(step=factor.step * factor.size, size=joined[-1].size):
            factor = factor._replace(size=joined.pop().size * factor.size)
        joined.append(factor)
    return tuple(joined)


@lru_cache(maxsize=4096)
def _divided(factors: tuple[Factor, ...], shape: tuple[int, ...]) -> Axes:
    left, axes = [*factors], []
    for size in shape:
        axis = []
        while size > 1:
            factor = left.pop(0)
            if factor.size > size and factor.size % size == 0:
                left.insert(0, factor._replace(size=factor.size // size))
                factor = factor._replace(step=factor.step * left[0].size, size=size)
            if size % factor.size:
                raise IrregularError
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return tuple(axes)


def flip(array: Any, axes: Sequence[int]) -> Any:
    """Takes a view or an array."""
    if not axes:
        return array
    return array.flip(axes) if isinstance(array, View) else lax.rev(array, axes)


class Step(NamedTuple):
    """What one equation does to a view, and the way back."""

    forth: Callable[[View], View]
    back: Callable[[View], View]


def step_of(equation: JaxprEqn) -> Step | None:
    """It is None unless the equation only renames the elements of its one operand."""
    name, parameters = equation.primitive.name, equation.params
    if name not in RENAMINGS or not name_of(equation):
        return None
    if not all(map(is_viewable, (equation.invars[0], *equation.outvars))):
        return None
    old, new = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if name == "rev":
        return Step(*[lambda view: view.flip(parameters["dimensions"])] * 2)
    if prod(old) != prod(new) or any(a > b for a, b in pairwise(parameters.get("broadcast_dimensions", ()))):
        return None
    order = _order(equation)
    return Step(
        lambda view: view.transpose(order).reshape(new),
        lambda view: view.reshape([old[axis] for axis in order]).transpose([*map(list(order).index, range(len(old)))]),
    )


def keeps_order(equation: JaxprEqn) -> bool:
    """Whether it only renames elements, and leaves each where it lies in memory."""
    if equation.primitive.name == "rev" or not step_of(equation):
        return False
    long = [axis for axis in _order(equation) if shape_of(equation.invars[0])[axis] > 1]
    return long == sorted(long)


def _order(renaming: JaxprEqn) -> Sequence[int]:
    """That in which it takes its operand's axes."""
    given, is_reshape = renaming.params, renaming.primitive.name == "reshape"
    return given.get("permutation") or (is_reshape and given["dimensions"]) or range(len(shape_of(renaming.invars[0])))


class Views:
    """Follows equations in order. It knows what each value is a view of, and how each base lies in memory.

    XLA lays out the result of a pointwise operation like its operands, so a transpose on the way costs nothing.
    """

    def __init__(self) -> None:
        self._views: dict[Var, tuple[Var, View]] = {}
        self._orders: dict[Var, tuple[int, ...] | None] = {}
        self._made: set[tuple[Var, tuple[Factor, ...]]] = set()

    def of(self, variable: Any) -> tuple[Var, View]:
        return self._views.get(variable) or (variable, View.of(shape_of(variable)))

    def follow(self, equation: JaxprEqn, *, is_pointwise: bool) -> None:
        if not equation.outvars or not is_viewable(result := equation.outvars[0]):
            return
        if step := step_of(equation):
            base, view = self.of(equation.invars[0])
            try:
                self._views[result] = base, step.forth(view)
            except IrregularError:
                return
        elif is_pointwise:
            alike = (atom for atom in equation.invars if is_viewable(atom) and shape_of(atom) == shape_of(result))
            self._orders[result] = next(filter(None, map(self._order, alike)), None)

    def note_made(self, operands: Iterable[Any]) -> None:
        """These are in memory in their own order, so any later use of them copies nothing."""
        self._made.update((base, view.factors) for base, view in map(self.of, operands))

    def is_copy(self, base: Var, view: View) -> bool:
        order = self._base_order(base)
        return order is not None and view.is_copy(order) and (base, view.factors) not in self._made

    def _base_order(self, base: Var) -> tuple[int, ...] | None:
        """None stands for any order, as of a broadcast."""
        return self._orders.get(base, tuple(range(len(shape_of(base)))))

    def _order(self, variable: Any) -> tuple[int, ...] | None:
        base, view = self.of(variable)
        if (order := self._base_order(base)) is None:
            return None
        places = [[(order.index(factor.axis), -factor.step) for factor in axis] for axis in view.axes]
        return tuple(sorted(range(len(places)), key=places.__getitem__))
