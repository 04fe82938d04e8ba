"""Writes nearest upsampling that no pass took over as a broadcast, and its gradient as a sum.

`jax.image.resize` has a gather there. XLA scatters its gradient, many times slower and in no fixed order.
"""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxconv.fusion.indexing.selections import Selections
from jaxconv.fusion.indexing.views import IrregularError
from jaxconv.fusion.indexing.windows import is_plain
from jaxconv.fusion.jaxprs.atoms import shape_of, type_of
from jaxconv.fusion.jaxprs.constants import Constants
from jaxconv.fusion.jaxprs.equations import Equations, Program
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.fusion.jaxprs.splicing import inlined, typed_like
from jaxconv.ops.widths import wide


def with_plain_repeats(program: Program) -> Program:
    if not any(map(_may_repeat, program.equations)):
        return program
    constants = Constants({each: own for own in program.equations for each in own.outvars})
    selections, written = Selections((), {}, constants), Equations(inlines=True, merges=False)
    for equation in program.equations:
        with suppress(IrregularError):
            if _may_repeat(equation):
                written.replace(equation.outvars, _rewritten(equation, selections, written))
                continue
        written.add(equation)
    return written.program(program.results)


def _may_repeat(equation: JaxprEqn) -> bool:
    if name_of(equation) not in ("gather", "scatter-add"):
        return False
    return is_plain(equation, equation.outvars[0]) and not type_of(equation.outvars[0]).sharding.mesh.explicit_axes


def _rewritten(equation: JaxprEqn, selections: Selections, written: Equations) -> list[Any]:
    is_gather = name_of(equation) == "gather"
    source: Any = equation.invars[0 if is_gather else 2]
    small, axis, indices, _ = selections.before(equation) if is_gather else selections.after(equation, source)
    times = len(indices) // shape_of(small)[axis]
    if times < 2 or not np.array_equal(indices, np.arange(shape_of(small)[axis]).repeat(times)):
        raise IrregularError
    settings = int(axis), times, type_of(equation.outvars[0])
    return inlined(written, equation, _repeated if is_gather else _summed, settings, written.read([source]))


def _repeated(settings: tuple[int, int, Any], small: jax.Array) -> jax.Array:
    axis, times, out = settings
    return typed_like(jnp.repeat(small, times, axis), out)


def _summed(settings: tuple[int, int, Any], large: jax.Array) -> jax.Array:
    axis, times, out = settings
    groups = large.reshape(*out.shape[: axis + 1], times, *out.shape[axis + 1 :])
    return typed_like(groups.sum(axis + 1, wide(large.dtype)), out)
