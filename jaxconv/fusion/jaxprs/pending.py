"""Equations that stand for a call of one of our own functions, until the last stage. It takes its settings first."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, Var

from jaxconv.fusion.jaxprs.equations import Equations
from jaxconv.fusion.jaxprs.splicing import calling, inlined, traced

PENDING = Primitive("jaxconv_pending")
# These two stay calls, by which `explain` knows them.
PENDING_SUM, PENDING_WINDOW = Primitive("jaxconv_pending_sum"), Primitive("jaxconv_pending_window")


def pending(
    place: JaxprEqn,
    function: Callable[..., Any],
    settings: Hashable,
    atoms: Sequence[Any],
    *,
    primitive: Primitive = PENDING,
    aval: Any = None,
) -> JaxprEqn:
    """The function is traced for the type of its result, unless that is given."""
    result = Var(traced(place, function, settings, atoms).out_avals[0] if aval is None else aval)
    parameters = {"function": function, "settings": settings}
    return place.replace(invars=[*atoms], outvars=[result], primitive=primitive, params=parameters)


def spell_out(written: Equations, equation: JaxprEqn) -> None:
    """Adds the equation, or those that it stands for."""
    if equation.primitive not in (PENDING, PENDING_SUM, PENDING_WINDOW):
        written.add(equation)
        return
    function, settings, atoms = *equation.params.values(), written.read(equation.invars)
    if equation.primitive is PENDING:
        written.replace(equation.outvars, inlined(written, equation, function, settings, atoms))
    else:
        written.list += calling(equation, function, settings, atoms)
        written.replace(equation.outvars, written.list[-1].outvars)
