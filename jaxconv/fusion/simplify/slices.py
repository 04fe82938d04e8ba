"""Takes a slice of a concatenation from the one piece that has it, as where a cache of frames is renewed."""

from typing import Any

from jax.extend.core import JaxprEqn

from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of
from jaxconv.fusion.jaxprs.equations import Program
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.internals import placement


def with_slices_of_pieces(program: Program) -> Program:
    wholes = {each.outvars[0]: each for each in program.equations if name_of(each) == "concatenate"}
    return Program([_of_piece(each, wholes) for each in program.equations], program.results) if wholes else program


def _of_piece(equation: JaxprEqn, wholes: dict[Any, JaxprEqn]) -> JaxprEqn:
    is_slice = name_of(equation) == "slice" and is_viewable(equation.invars[0]) and is_viewable(equation.outvars[0])
    if not is_slice or not (whole := wholes.get(equation.invars[0])) or any(placement(whole)):
        return equation
    axis, aval = whole.params["dimension"], type_of(whole.outvars[0])
    starts, limits = ([*equation.params[key]] for key in ("start_indices", "limit_indices"))
    for piece in whole.invars:
        size = shape_of(piece)[axis]
        if starts[axis] >= 0 and limits[axis] <= size and type_of(piece).update(shape=aval.shape) == aval:
            cut = {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
            return equation.replace(invars=[piece], params=equation.params | cut)
        starts[axis] -= size
        limits[axis] -= size
    return equation
