"""Opens a fused body as far as its custom calls, where those may read or write a slice of a stack."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.views import keeps_order
from jaxconv.fusion.jaxprs.atoms import is_viewable, variables
from jaxconv.fusion.jaxprs.bodies import primitives_in
from jaxconv.fusion.jaxprs.equations import Equations, Program
from jaxconv.fusion.jaxprs.splicing import spliced_jaxpr
from jaxconv.fusion.loops.scans import Operands
from jaxconv.fusion.loops.totals import with_totals_in_passes
from jaxconv.ops import casts, lowering
from jaxconv.ops.fused import kind_of
from jaxconv.ops.group import GROUP
from jaxconv.ops.sweep import SWEEP


class Bases(dict[Var, Var]):
    """For each value, the first that has the same bytes in the same order."""

    def __init__(self, equations: Iterable[JaxprEqn]) -> None:
        for equation in filter(_keeps_bytes, equations):
            pairs = zip(equation.invars, equation.outvars, strict=True)
            self.update((new, self[old]) for old, new in pairs if isinstance(old, Var))

    def __missing__(self, value: Var) -> Var:
        return value


def opened(body: Any, operands: Operands) -> Program:
    """The `operands` are the body's own. Other calls stay closed, as JAX lowers equal ones once."""
    flat = Equations(inlines=True, merges=False)
    for equation in (each for each in body.eqns if each.outvars):  # The others are there for checkify.
        flat.open(equation, equation.params["jaxpr"].jaxpr) if equation.primitive is GROUP else flat.add(equation)
    equations, results = with_totals_in_passes(flat.program(body.outvars), {*operands.carry})
    bases, written = Bases(equations), Equations(inlines=True, merges=False)
    sliced = {bases[each] for each in variables((*operands.stacks, *results[len(operands.carry) :]))}
    for equation in equations:
        atoms = (*equation.invars, *equation.outvars)
        is_sliced = any(bases[each] in sliced for each in variables(atoms))
        has_elements = all(map(is_viewable, variables(atoms)))
        if is_sliced and has_elements and (lowered := _lowered(equation)):
            written.open(equation, lowered)
        else:
            written.add(equation)
    return written.program(results)


def _lowered(equation: JaxprEqn) -> Any:
    """The jaxpr that it becomes on one GPU, unless a pass in that is left to lax, which `install` would take back."""
    if not (function := _on_cuda(equation)):
        return None
    jaxpr = spliced_jaxpr(equation, function, equation.invars)
    return None if jaxpr.consts or lax.conv_general_dilated_p.name in primitives_in(jaxpr) else jaxpr.jaxpr


def _on_cuda(equation: JaxprEqn) -> Callable[..., Any] | None:
    given = equation.params
    if kind := kind_of(equation):
        return partial(lowering.on_cuda, kind, given["convolution"], given["out_dtype"], 1)
    if equation.primitive is SWEEP and given["sweeping"].options.enabled:
        return partial(given["sweeping"].on_cuda, 1)
    return partial(casts.together, **given) if equation.primitive is casts.CASTS else None


def _keeps_bytes(equation: JaxprEqn) -> bool:
    return equation.primitive is lax.optimization_barrier_p or keeps_order(equation)
