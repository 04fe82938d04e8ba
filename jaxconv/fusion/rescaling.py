"""Lets an int8 convolution give float32 at once, if its int32 sums are only on their way to a cast to a float.

Epilogues compute in floats, so the rescale that follows can then be one. Views and integer addends may lie on the way.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.flatten import leading_to, readers_of, variables
from jaxconv.fusion.views import step_of, type_of

_FLOAT = np.dtype("float32")


def with_float_sums(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> Sequence[JaxprEqn]:
    if not any(map(_gives_sums, equations)):
        return equations
    readers, makers = readers_of(equations, results), dict[Var, JaxprEqn]()
    written: list[JaxprEqn] = []

    def as_float(atom: Any, cast: JaxprEqn) -> Var:
        result = Var(type_of(atom).update(dtype=_FLOAT, weak_type=False))
        if not (maker := makers.get(atom) if isinstance(atom, Var) else None):
            parameters = {**cast.params, "new_dtype": _FLOAT, "weak_type": False, "sharding": None}
            written.append(cast.replace(invars=[atom], outvars=[result], params=parameters))
        elif _gives_sums(maker):
            written.append(maker.replace(outvars=[result], params={**maker.params, "preferred_element_type": _FLOAT}))
        else:
            written.append(maker.replace(invars=[as_float(each, cast) for each in maker.invars], outvars=[result]))
        return result

    for equation in equations:
        name, reads_sums = equation.primitive.name, any(each in makers for each in variables(equation.invars))
        gives_sums = _gives_sums(equation) or (reads_sums and (name in ("add", "sub") or step_of(equation)))
        if reads_sums and name == "convert_element_type" and _is_narrow_float(equation.outvars[0]):
            equation = equation.replace(invars=[as_float(equation.invars[0], equation)])
        elif gives_sums and len(readers[equation.outvars[0]]) == 1:
            makers[equation.outvars[0]] = equation
        written.append(equation)
    return leading_to(written, results)


def _gives_sums(equation: JaxprEqn) -> bool:
    atoms = (*equation.invars, *equation.outvars)
    is_convolution = equation.primitive is lax.conv_general_dilated_p
    return is_convolution and [type_of(atom).dtype.name for atom in atoms] == ["int8", "int8", "int32"]


def _is_narrow_float(atom: Any) -> bool:
    return type_of(atom).dtype.name in ("bfloat16", "float16", "float32")
