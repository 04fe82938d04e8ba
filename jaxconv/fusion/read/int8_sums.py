"""Lets an int8 convolution give float32 at once, if its int32 sums are only on their way to a cast to a float.

Epilogues compute in floats, so the rescale that follows can then be one. Views may lie on the way, but no integer
arithmetic: float32 holds a sum exactly only up to 2**24, and a bias that cancels most of it would show the loss.
"""

from collections.abc import Container
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.views import step_of
from jaxconv.fusion.jaxprs.atoms import type_of, variables
from jaxconv.fusion.jaxprs.equations import Program, leading_to, readers_of, retyped

_FLOAT = np.dtype("float32")


def with_float_sums(program: Program, fused: Container[Var]) -> Program:
    """`fused` has the results of the convolutions that may change."""
    equations, results = program
    if not any(map(_gives_sums, equations)):
        return program
    readers, makers = readers_of(equations, results), dict[Any, JaxprEqn]()
    written: list[JaxprEqn] = []
    for equation in equations:
        reads_sums = any(each in makers for each in variables(equation.invars))
        gives_sums = (_gives_sums(equation) and equation.outvars[0] in fused) or (reads_sums and step_of(equation))
        if reads_sums and equation.primitive is lax.convert_element_type_p and _is_narrow_float(equation.outvars[0]):
            chain = [makers[equation.invars[0]]]
            while not _gives_sums(chain[-1]):
                chain.append(makers[chain[-1].invars[0]])
            convolution = chain.pop()
            convolution = convolution.replace(params={**convolution.params, "preferred_element_type": _FLOAT})
            written += retyped([convolution, *reversed(chain)], convolution.invars, _FLOAT)
            equation = equation.replace(invars=[*written[-1].outvars])
        elif gives_sums and len(readers[equation.outvars[0]]) == 1:
            makers[equation.outvars[0]] = equation
        written.append(equation)
    return Program(leading_to(written, results), results)


def _gives_sums(equation: JaxprEqn) -> bool:
    atoms = (*equation.invars, *equation.outvars)
    is_convolution = equation.primitive is lax.conv_general_dilated_p
    return is_convolution and [type_of(atom).dtype.name for atom in atoms] == ["int8", "int8", "int32"]


def _is_narrow_float(atom: Any) -> bool:
    return type_of(atom).dtype.name in ("bfloat16", "float16", "float32")
