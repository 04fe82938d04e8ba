"""Works out the values that follow from constants by the little arithmetic that indices take."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxconv.fusion.views import shape_of, type_of

_MOST_INDICES, _LONGEST_CHAIN = 2**22, 40
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else np.trunc(a / b),
    "rem": np.fmod,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "floor": np.floor,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "select_n": lambda which, *cases: np.choose(which, cases),
    **dict.fromkeys(("convert_element_type", "reshape", "squeeze", "pvary", "reshard"), lambda a: a),
}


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
            if maker.primitive.name not in ("broadcast_in_dim", "pvary"):
                return False
            atom = maker.invars[0]
        return (numbers := self.of(atom)) is not None and not numbers.any()

    def _evaluated(self, variable: Var, depth: int) -> np.ndarray | None:
        equation, aval = self._makers.get(variable), type_of(variable)
        if not equation or not all(isinstance(size, int) for size in aval.shape) or aval.size > _MOST_INDICES:
            return None
        if equation.primitive is lax.iota_p and aval.ndim == 1:
            return np.arange(aval.size).astype(aval.dtype)
        is_renamed = equation.primitive.name == "broadcast_in_dim" and prod(shape_of(equation.invars[0])) == aval.size
        function = _ON_NUMBERS.get("reshape" if is_renamed else equation.primitive.name)
        if not function or aval.size != max(aval.shape, default=1):
            return None
        inputs = [self.of(each, depth) for each in equation.invars]
        is_division = equation.primitive.name in ("div", "rem")
        if any(each is None for each in inputs) or (is_division and not np.all(inputs[1])):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(function(*inputs)).astype(aval.dtype).reshape(aval.shape)
