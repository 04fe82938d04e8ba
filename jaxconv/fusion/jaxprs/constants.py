"""Works out the values that follow from constants by the little arithmetic that indices take."""

from collections.abc import Mapping
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxconv.fusion.jaxprs.atoms import shape_of, type_of
from jaxconv.fusion.jaxprs.primitives import ROWS, name_of, row_of

_MOST_INDICES, _LONGEST_CHAIN = 2**22, 40


class Constants:
    def __init__(self, makers: Mapping[Var, JaxprEqn]) -> None:
        self._makers = makers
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
        is_renamed = name_of(equation) == "broadcast_in_dim" and prod(shape_of(equation.invars[0])) == aval.size
        function = (ROWS["reshape"] if is_renamed else row_of(equation)).on_numbers
        if not function or aval.size != max(aval.shape, default=1):
            return None
        inputs = [self.of(each, depth) for each in equation.invars]
        known = [each for each in inputs if each is not None]
        if len(known) < len(inputs) or _differs_from_xla(equation, known):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(function(*known)).astype(aval.dtype).reshape(aval.shape)


def _differs_from_xla(equation: JaxprEqn, inputs: list[np.ndarray]) -> bool:
    """NumPy does so in a division by zero, in a product of another type, and in a cast that XLA saturates."""
    name, dtype = equation.primitive.name, type_of(equation.outvars[0]).dtype
    if name in ("div", "rem"):
        return not inputs[1].all()
    if name == "convert_element_type" and jnp.issubdtype(dtype, np.integer):
        wide, limits = inputs[0].real.astype(np.float64), jnp.iinfo(dtype)
        return not np.all((limits.min <= wide) & (wide < limits.max + 1))
    return name == "mul" and any(each.dtype != dtype for each in inputs)
