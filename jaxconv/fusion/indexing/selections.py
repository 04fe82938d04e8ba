"""Finds the equations that pick a large value's elements from a small one along one axis, or that are their transpose.

Such a *selection* starts at a concatenation or a gather, and its transpose at a split or a scatter. The positions of
the large value are followed from there, through slices, reversals and the like, until all are in one value again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.views import IrregularError
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of
from jaxconv.fusion.jaxprs.constants import Constants
from jaxconv.fusion.jaxprs.equations import Readers
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.internals import placement
from jaxconv.ops.fills import ZERO

_MOST_EQUATIONS, _LONGEST_AXIS = 64, 2**22
_Move = tuple[int, Callable[[np.ndarray], np.ndarray]]  # An axis, and what becomes of positions along it.


class Selection(NamedTuple):
    """Along `axis`, the large value has the elements of `small` at these `indices`. The `between` lead to that."""

    small: Var
    axis: int
    indices: np.ndarray
    between: Sequence[Var] = ()


class Selections:
    """The methods raise IrregularError where there is no selection."""

    def __init__(self, equations: Sequence[JaxprEqn], readers: Readers, constants: Constants) -> None:
        self._equations, self._readers, self._constants = equations, readers, constants
        self._places = {variable: index for index, each in enumerate(equations) for variable in each.outvars}

    def before(self, equation: JaxprEqn) -> Selection:
        """The one that gives the equation's result."""
        large = equation.outvars[0]
        if name_of(equation) == "gather":
            return self._indexed(equation, equation.invars[0], large)
        if name_of(equation) != "concatenate":
            raise IrregularError
        lines = _Lines(large, equation.params["dimension"])
        for _ in range(_MOST_EQUATIONS):
            value = max(lines.held, key=lambda each: self._places.get(each, -1))
            if value not in self._places:
                break
            equation, pairs = self._equations[self._places[value]], lines.held.pop(value)
            for index, operand in self._operands(equation):
                lines.add(operand, pairs, equation, (index, equation.outvars.index(value)), is_back=True)
            lines.held = {each: own for each, own in lines.held.items() if own.size}
            if len(lines.held) <= 1:
                return lines.selection()
        raise IrregularError

    def after(self, equation: JaxprEqn, large: Var) -> Selection:
        """The one whose transpose starts with this reader of the large value."""
        is_scatter = name_of(equation) == "scatter-add" and large is equation.invars[2]
        if is_scatter and self._constants.is_zero(equation.invars[0]):
            return self._indexed(equation, equation.outvars[0], large)
        if name_of(equation) != "split":
            raise IrregularError
        lines, unread, between = _Lines(large, equation.params["axis"]), {large: [equation]}, list[Var]()
        for _ in range(_MOST_EQUATIONS):
            readers = [reader for own in unread.values() for reader in own]
            if not readers or not all(reader and reader.outvars for reader in readers):
                break
            equation = min(readers, key=lambda reader: self._places[reader.outvars[0]])
            for index, operand in self._operands(equation):
                if operand not in unread:
                    raise IrregularError
                for place, result in enumerate(equation.outvars):
                    lines.add(result, lines.held[operand], equation, (index, place), is_back=False)
            unread = {value: [each for each in own if each is not equation] for value, own in unread.items()}
            unread |= {each: self._readers[each] for each in equation.outvars if each in lines.held}  # type: ignore[misc]
            unread = {value: own for value, own in unread.items() if own}
            lines.held, between = {value: lines.held[value] for value in unread}, [*between, *equation.outvars]
            if len(unread) == 1 and not unread.keys().isdisjoint(equation.outvars):
                return lines.selection()._replace(between=between)
        raise IrregularError

    def _operands(self, equation: JaxprEqn) -> Iterator[tuple[int, Var]]:
        """Those that are not zeros."""
        if any(placement(equation)):
            raise IrregularError
        for index, atom in enumerate(equation.invars):
            is_further = name_of(equation) in ("pad", "concatenate", "add_any")
            if not (is_further and self._constants.is_zero(atom)):
                if not isinstance(atom, Var) or (name_of(equation) == "pad" and index):
                    raise IrregularError
                yield index, atom

    def _indexed(self, equation: JaxprEqn, small: Any, large: Var) -> Selection:
        numbers, at, shapes = (
            equation.params["dimension_numbers"],
            equation.invars[1],
            (shape_of(small), shape_of(large)),
        )
        whole, picked, mapped, *_ = map(tuple, numbers)
        indices = self._constants.of(at)
        if (
            len(picked) != 1
            or mapped != picked
            or shape_of(at)[1:] != (1,)
            or indices is None
            or not is_viewable(small)
        ):
            raise IrregularError
        (axis,), others = picked, tuple(each for each in range(len(shapes[0])) if each not in picked)
        is_along_axis = whole == others and shapes[1] == (*shapes[0][:axis], indices.size, *shapes[0][axis + 1 :])
        if not is_along_axis or indices.min() < 0 or indices.max() >= shapes[0][axis]:
            raise IrregularError
        return Selection(small, axis, indices.ravel().astype(int), [small])


class _Lines:
    """Pairs of a position in a value and the one along the large value's `axis` that it stands for.

    A value's position is its flat index, less the axes before and after that one, which must stay as they are.
    """

    def __init__(self, large: Var, axis: int) -> None:
        self.axis, self.shape = int(axis), shape_of(large)
        if not is_viewable(large) or self.shape[axis] > _LONGEST_AXIS:
            raise IrregularError
        self.outer, self.inner = prod(self.shape[:axis]), prod(self.shape[axis + 1 :])
        self.held: dict[Var, np.ndarray] = {large: np.tile(np.arange(self.shape[axis]), (2, 1))}

    def add(self, value: Var, pairs: np.ndarray, equation: JaxprEqn, ends: tuple[int, int], *, is_back: bool) -> None:
        """Takes the pairs across the equation to `value`. `ends` are the indices of its operand and of its result."""
        shapes, (axis, move) = _move(equation, *ends, is_back=is_back)
        old, new = shapes[::-1] if is_back else shapes
        if pairs.size and axis >= 0:
            is_alike = (old[:axis], old[axis + 1 :]) == (new[:axis], new[axis + 1 :])
            if not is_alike or prod(old[:axis]) % self.outer or prod(old[axis + 1 :]) % self.inner:
                raise IrregularError
            below = prod(old[axis + 1 :]) // self.inner
            along = move(pairs[0] // below % old[axis])
            moved = (pairs[0] // (below * old[axis]) * new[axis] + along) * below + pairs[0] % below
            pairs = np.stack([moved, pairs[1]])[:, (along >= 0) & (along < new[axis])]
        self.held[value] = np.concatenate([self.held.get(value, pairs[:, :0]), pairs], 1)

    def selection(self) -> Selection:
        for small, (own, large) in self.held.items():
            shape, indices = shape_of(small), np.full(self.shape[self.axis], ZERO)
            is_alike = len(shape) == len(self.shape) and all(
                axis == self.axis or size == self.shape[axis] for axis, size in enumerate(shape)
            )
            indices[large] = own
            if is_alike and is_viewable(small) and np.count_nonzero(indices != ZERO) == own.size:
                return Selection(small, self.axis, indices)
        raise IrregularError


def _move(equation: JaxprEqn, operand: int, result: int, *, is_back: bool) -> tuple[list[tuple[int, ...]], _Move]:
    """The shapes of that operand and that result, with one rank, and the way between them. Axis -1 moves nothing."""
    name, given = name_of(equation), equation.params
    old, new = shape_of(equation.invars[operand]), shape_of(equation.outvars[result])
    if not all(isinstance(size, int) for size in (*old, *new)):
        raise IrregularError
    if name == "broadcast_in_dim" and sorted(places := given["broadcast_dimensions"]) == [*places]:
        old = tuple(old[places.index(axis)] if axis in places else 1 for axis in range(len(new)))
    elif name == "reduce_sum":
        new = tuple(1 if axis in given["axes"] else size for axis, size in enumerate(old))
    elif (
        name in ("squeeze", "copy")
        or (name == "reshape" and not given["dimensions"])
        or (name == "add_any" and not is_back)
    ):
        return [old, new], (-1, np.asarray)
    elif name == "rev" and len(given["dimensions"]) == 1:
        (axis,) = given["dimensions"]
        return [old, new], (axis, lambda along: old[axis] - 1 - along)
    else:
        shifts = _shifts(equation, operand, result)
        axis = next((axis for axis in range(len(old)) if shifts.get(axis) or old[axis] != new[axis]), -1)
        if any(shift for other, shift in shifts.items() if other != axis):
            raise IrregularError
        return [old, new], (axis, lambda along: along + shifts[axis] * (-1 if is_back else 1))
    axis = next((axis for axis in range(len(old)) if old[axis] != new[axis]), -1)
    if axis >= 0 and is_back != (name == "broadcast_in_dim") and 0 not in (*old, *new):
        raise IrregularError
    return [old, new], (axis, np.zeros_like)


def _shifts(equation: JaxprEqn, operand: int, result: int) -> Mapping[int, int]:
    """How much further along each axis an element is in the result."""
    name, given = name_of(equation), equation.params
    if name == "slice" and max(given["strides"] or [1]) == 1:
        return {axis: -int(start) for axis, start in enumerate(given["start_indices"])}
    if name == "pad" and not any(gap for _, _, gap in given["padding_config"]):
        return {axis: int(low) for axis, (low, _, _) in enumerate(given["padding_config"])}
    if name == "concatenate":
        return {given["dimension"]: sum(shape_of(each)[given["dimension"]] for each in equation.invars[:operand])}
    if name == "split":
        return {int(given["axis"]): -int([0, *accumulate(given["sizes"])][result])}
    raise IrregularError
