"""Keeps a fault in the fuser from stopping the user's program."""

import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, check_jaxpr

from jaxconv.fusion.jaxprs.atoms import variables


def first_sound(attempts: Sequence[Callable[[], Any]], jaxpr: Any, *, strict: bool) -> Any:
    """The first valid jaxpr that an attempt gives, or else the one that they all start from."""
    faults = []
    for attempt in attempts:
        try:
            _check(rewritten := attempt(), jaxpr)
        except Exception as fault:
            if strict or isinstance(fault, Warning):  # A filter has made an error of it.
                raise
            faults.append(fault)
        else:
            break
    else:
        rewritten = jaxpr
    if faults:
        outcome = "on lax" if rewritten is jaxpr else "unfused"
        warnings.warn(_report(faults[0], jaxpr.debug_info.func_src_info, outcome), RuntimeWarning, stacklevel=1)
    return rewritten


def _check(rewritten: Any, jaxpr: Any) -> None:
    """`check_jaxpr`, which is slow, gets only the equations whose like it has not seen, and JAX has not written."""
    defined, seen, novel = {*rewritten.constvars, *rewritten.invars}, set(map(_signature, jaxpr.eqns)), []
    for equation in rewritten.eqns:
        if not defined.issuperset(variables(equation.invars)) or not defined.isdisjoint(equation.outvars):
            check_jaxpr(rewritten)
        defined.update(equation.outvars)
        if (signature := _signature(equation)) not in seen and not equation.effects:
            seen.add(signature)
            novel.append(equation)
    made = {each for equation in novel for each in equation.outvars}
    check_jaxpr(
        Jaxpr((), [*defined - made], rewritten.outvars, novel, debug_info=jaxpr.debug_info.with_unknown_names())
    )


def _signature(equation: JaxprEqn) -> Hashable:
    """Copies of an equation share its parameters."""
    return equation.primitive, id(equation.params), *[each.aval for each in (*equation.invars, *equation.outvars)]


def _report(fault: Exception, place: str, outcome: str) -> str:
    frames = [each for each in traceback.extract_tb(fault.__traceback__) if "jaxconv" in Path(each.filename).parts]
    where = " > ".join(f"{Path(each.filename).name}:{each.lineno}" for each in frames[-3:])
    return (
        f"jaxconv: accelerate could not rewrite {place}, so that part runs {outcome}. Its values are right, but it may "
        f"be slower. This is a fault in jaxconv. Please report it with your model and this line: "
        f"{type(fault).__name__}: {str(fault).partition(chr(10))[0][:200]} ({where}; jax {jax.__version__}). "
        "With jaxconv.options(strict=True) you get the whole traceback."
    )
