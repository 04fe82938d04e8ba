"""Works out the values that follow from constants by the little arithmetic that indices and interpolation take."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxconv.fusion.jaxprs.atoms import shape_of, type_of
from jaxconv.fusion.jaxprs.primitives import name_of, row_of

_MOST_INDICES, _LONGEST_CHAIN = 2**22, 40


class Constants:
    """It knows only values that have at most so many axes of a size over 1."""

    def __init__(self, makers: Mapping[Var, JaxprEqn], most_axes: int = 1) -> None:
        self._makers, self._most_axes = makers, most_axes
        self._known: dict[Var, np.ndarray | None] = {}

    def of(self, atom: Any, depth: int = 0) -> np.ndarray | None:
        if isinstance(atom, Literal):
            return np.asarray(atom.val, type_of(atom).dtype)
        if atom not in self._known:
            self._known[atom] = self._evaluated(atom, depth + 1) if depth < _LONGEST_CHAIN else None
        return self._known[atom]

    def is_zero(self, atom: Any) -> bool:
        while not isinstance(atom, Literal) and (maker := self._makers.get(atom)) and prod(shape_of(atom)) > 1:
            if name_of(maker) not in ("broadcast_in_dim", "pvary"):
                return False
            atom = maker.invars[0]
        return (numbers := self.of(atom)) is not None and not numbers.any()

    def _evaluated(self, variable: Var, depth: int) -> np.ndarray | None:
        equation, aval = self._makers.get(variable), type_of(variable)
        if not equation or not all(isinstance(size, int) for size in aval.shape) or aval.size > _MOST_INDICES:
            return None
        if name_of(equation) == "iota" and aval.ndim == 1:
            return np.arange(aval.size).astype(aval.dtype)
        if not (function := _on_numbers(equation)) or sum(size > 1 for size in aval.shape) > self._most_axes:
            return None
        inputs = [self.of(each, depth) for each in equation.invars]
        known = [each for each in inputs if each is not None]
        if len(known) < len(inputs) or _differs_from_xla(equation, known):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(function(*known)).astype(aval.dtype).reshape(aval.shape)


def _on_numbers(equation: JaxprEqn) -> Callable[..., Any] | None:
    given, shape = equation.params, shape_of(equation.outvars[0])
    if name_of(equation) == "reduce_sum":
        return partial(np.sum, axis=tuple(given["axes"]))
    if name_of(equation) == "broadcast_in_dim" and [*(places := given["broadcast_dimensions"])] == sorted(places):
        sizes = dict(zip(places, shape_of(equation.invars[0]), strict=True))
        return lambda value: np.broadcast_to(value.reshape([sizes.get(at, 1) for at in range(len(shape))]), shape)
    return row_of(equation).on_numbers


def _differs_from_xla(equation: JaxprEqn, inputs: list[np.ndarray]) -> bool:
    """NumPy does so in a division by zero, in a product of another type, and in a cast that XLA saturates."""
    name, dtype = equation.primitive.name, type_of(equation.outvars[0]).dtype
    if name in ("div", "rem"):
        return not inputs[1].all()
    if name == "convert_element_type" and jnp.issubdtype(dtype, np.integer):
        wide, limits = inputs[0].real.astype(np.float64), jnp.iinfo(dtype)
        return not np.all((limits.min <= wide) & (wide < limits.max + 1))
    return name == "mul" and any(each.dtype != dtype for each in inputs)
