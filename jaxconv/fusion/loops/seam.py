"""The equation that stands between the bodies of two loops, while they are fused as one program."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, Var, no_effects

SEAM = Primitive("jaxconv_seam")
SEAM.multiple_results = True
SEAM.def_abstract_eval(lambda *_, types: types)


def seam(place: JaxprEqn, results: Sequence[Any], operands: Sequence[Var]) -> JaxprEqn:
    """It reads the first body's `results` and gives the second's `operands`. So no call can hold work of both."""
    parameters = {"types": tuple(each.aval for each in operands)}
    return place.replace(invars=[*results], outvars=[*operands], primitive=SEAM, params=parameters, effects=no_effects)
