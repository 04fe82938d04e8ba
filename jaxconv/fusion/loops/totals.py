"""Finds the weight gradients that a body adds to its carry, and lets their passes do that."""

from collections.abc import Container
from contextlib import suppress
from functools import partial

import jax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.views import keeps_order
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, Readers, readers_of
from jaxconv.fusion.jaxprs.primitives import is_widening, name_of
from jaxconv.fusion.jaxprs.splicing import spliced_jaxpr, typed_like
from jaxconv.ops.fused import kind_of
from jaxconv.ops.totals import added_to
from jaxconv.plan import UnservedError
from jaxconv.problem import Pass


def with_totals_in_passes(program: Program, carry: Container[Var]) -> Program:
    """That drops the gradient's own rounding, and adds none."""
    readers, written = readers_of(*program), Equations(inlines=True, merges=False)
    for equation in program.equations:
        with suppress(UnservedError):
            addition = _addition(equation, readers) if kind_of(equation) is Pass.BACKWARD_WEIGHT else None
            if addition and (totals := [each for each in variables(addition.invars) if each in carry]):
                atoms = [*totals, *written.read(equation.invars)]
                jaxpr = spliced_jaxpr(equation, partial(_added, equation, addition), atoms).jaxpr
                written.replace(addition.outvars, written.inline(jaxpr, atoms, equation.source_info))
                continue
        written.add(equation)
    return written.program(program.results)  # It drops what led to the additions.


def _addition(gradient: JaxprEqn, readers: Readers) -> JaxprEqn | None:
    """The only use of its result, past reshapes and casts that keep its values, if that adds an array like it."""
    value = gradient.outvars[0]
    while all(map(is_viewable, (value, *gradient.invars))) and len(readers[value]) == 1 and (use := readers[value][0]):
        if name_of(use) in ("add", "add_any"):
            return use if shape_of(use.invars[0]) == shape_of(use.invars[1]) else None
        if not (keeps_order(use) or is_widening(use)):
            break
        value = use.outvars[0]
    return None


def _added(gradient: JaxprEqn, addition: JaxprEqn, total: jax.Array, *operands: jax.Array) -> jax.Array:
    result = added_to(total, gradient.params["convolution"], gradient.params["out_dtype"], *operands)
    return typed_like(result, type_of(addition.outvars[0]))
