"""Recognises zero padding and nearest upsampling by what they do to each axis, and likewise their transposes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxconv.fusion.frames import renaming
from jaxconv.fusion.views import Factor, IrregularError, View, shape_of, type_of

_MOST_INDICES = 2**22
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else np.trunc(a / b),
    "floor": np.floor,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    **dict.fromkeys(("convert_element_type", "reshape", "squeeze", "pvary", "reshard"), lambda a: a),
}


@dataclass(frozen=True)
class Copy:
    """A pass's x is a smaller tensor, with each pixel repeated `factors` times and then `padding` zeros around it.

    `frame` places a value of the program in that smaller tensor, whose first spatial axis is `first`.
    """

    frame: View
    first: int
    factors: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(shape: tuple[int, ...], rank: int) -> "Copy":
        return Copy(View.of(shape), len(shape) - rank - 1, (1,) * rank, ((0, 0),) * rank)

    def cropped(self, axis: int, low: int, high: int) -> "Copy":
        if low == high == 0:
            return self
        factor, index = self._fastest(axis)
        if min(low, high) < 0 or self.frame.axes[axis] != (factor,) or factor.size < self.frame.base_shape[factor.axis]:
            raise IrregularError
        widths = tuple(
            old + new * self.factors[index] for old, new in zip(self.padding[index], (low, high), strict=True)
        )
        return replace(self._resized(factor, factor.size - low - high, 1), padding=_with(self.padding, index, widths))

    def shrunk(self, axis: int, times: int) -> "Copy":
        if times == 1:
            return self
        factor, index = self._fastest(axis)
        if factor.size % times:
            raise IrregularError
        factors = _with(self.factors, index, self.factors[index] * times)
        return replace(self._resized(factor, factor.size // times, times), factors=factors)

    def channels(self, axis: int, count: int) -> View:
        """The frame of a piece of the value along this axis, which must be that of the channels."""
        last = len(self.frame.base_shape) - 1
        if self.frame.axes[axis] != (whole := Factor(last, 1, self.frame.base_shape[last]),):
            raise IrregularError
        return self._resized(whole, count, 1).frame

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


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


class Copies:
    """Each method goes over one equation, from its larger side to its smaller, or raises IrregularError."""

    def __init__(self, makers: Mapping[Var, JaxprEqn]) -> None:
        self._makers = makers
        self._numbers = cache(self._evaluated)

    def before(self, copy: Copy, equation: JaxprEqn) -> Copy:
        """From the equation's result to its first operand."""
        name, given, source = equation.primitive.name, equation.params, shape_of(equation.invars[0])
        if step := renaming(equation):
            return replace(copy, frame=step.back(copy.frame))
        if name == "pad" and self._is_zero(equation.invars[1]):
            return _cropped(copy, given["padding_config"])
        if name == "broadcast_in_dim" and sorted(places := given["broadcast_dimensions"]) == [*places]:
            sizes = dict(zip(places, source, strict=True))
            return _shrunk_to(copy, [sizes.get(axis, 1) for axis in range(len(copy.frame.axes))]).reshaped(source)
        if name == "gather":
            numbers = given["dimension_numbers"]
            axes = numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map
            return self._indexed(copy, equation.invars[1], source, *axes)
        raise IrregularError

    def after(self, copy: Copy, equation: JaxprEqn, value: Var) -> Copy:
        """From the equation's operand `value` to its result."""
        name, given, result = equation.primitive.name, equation.params, shape_of(equation.outvars[0])
        if step := renaming(equation):
            return replace(copy, frame=step.forth(copy.frame))
        if name == "pad" and value is equation.invars[0]:
            return _cropped(copy, [(-low, -high, gap) for low, high, gap in given["padding_config"]])
        if name == "slice":
            ends = zip(given["start_indices"], given["limit_indices"], shape_of(value), strict=True)
            gap = max(given["strides"] or [1]) - 1
            return _cropped(copy, [(start, size - limit, gap) for start, limit, size in ends])
        if name == "reduce_sum":
            sizes = [1 if axis in given["axes"] else size for axis, size in enumerate(shape_of(value))]
            return _shrunk_to(copy, sizes).reshaped(result)
        if name == "scatter-add" and value is equation.invars[2] and self._is_zero(equation.invars[0]):
            numbers = given["dimension_numbers"]
            axes = numbers.update_window_dims, numbers.inserted_window_dims, numbers.scatter_dims_to_operand_dims
            return self._indexed(copy, equation.invars[1], result, *axes)
        raise IrregularError

    def _indexed(self, copy: Copy, indices: Any, small: tuple[int, ...], whole: Any, picked: Any, mapped: Any) -> Copy:
        """The large tensor has the small one's axes `whole`, and along `picked` its elements at the indices."""
        large = copy.frame.shape
        if len(picked) != 1 or mapped != picked or len(large) != len(small) or shape_of(indices)[1:] != (1,):
            raise IrregularError
        (axis,) = picked
        times, numbers = large[axis] // small[axis], self._numbers_of(indices)
        is_along_axis = [*whole] == [each for each in range(len(small)) if each != axis]
        if not is_along_axis or large != _with(small, axis, times * small[axis]) or numbers is None:
            raise IrregularError
        if not np.array_equal(numbers.ravel(), np.arange(large[axis]) // times):
            raise IrregularError
        return copy.shrunk(axis, times)

    def _is_zero(self, atom: Any) -> bool:
        while not isinstance(atom, Literal) and (maker := self._makers.get(atom)) and prod(shape_of(atom)) > 1:
            if maker.primitive.name not in ("broadcast_in_dim", "pvary"):
                return False
            atom = maker.invars[0]
        return (numbers := self._numbers_of(atom)) is not None and not numbers.any()

    def _numbers_of(self, atom: Any) -> np.ndarray | None:
        """The value, if it follows from constants by the little arithmetic that indices take."""
        return np.asarray(atom.val, type_of(atom).dtype) if isinstance(atom, Literal) else self._numbers(atom)

    def _evaluated(self, variable: Var) -> np.ndarray | None:
        equation, aval = self._makers.get(variable), type_of(variable)
        if not equation or not all(isinstance(size, int) for size in aval.shape) or aval.size > _MOST_INDICES:
            return None
        if equation.primitive is lax.iota_p and aval.ndim == 1:
            return np.arange(aval.size).astype(aval.dtype)
        is_renamed = equation.primitive.name == "broadcast_in_dim" and prod(shape_of(equation.invars[0])) == aval.size
        function = _ON_NUMBERS.get("reshape" if is_renamed else equation.primitive.name)
        if not function or aval.size != max(aval.shape, default=1):
            return None
        inputs = [*map(self._numbers_of, equation.invars)]
        if any(each is None for each in inputs):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(function(*inputs)).astype(aval.dtype).reshape(aval.shape)


def _cropped(copy: Copy, config: Any) -> Copy:
    for axis, (low, high, gap) in enumerate(config):
        if gap:
            raise IrregularError
        copy = copy.cropped(axis, int(low), int(high))
    return copy


def _shrunk_to(copy: Copy, sizes: list[int]) -> Copy:
    """From the last axis on, because the fastest pixels must go first."""
    for axis, size in reversed([*enumerate(sizes)]):
        copy = copy.shrunk(axis, copy.frame.shape[axis] // size)
    return copy
