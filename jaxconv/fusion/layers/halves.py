"""Cuts a function's derivative in two: the results with the fewest bytes that must be saved, and all the rest."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.jaxprs.atoms import type_of, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, between, closed
from jaxconv.fusion.jaxprs.pointwise import is_pointwise
from jaxconv.fusion.jaxprs.primitives import Trait, row_of
from jaxconv.fusion.schedule.cut import fewest_bytes
from jaxconv.ops.widths import evaluated


class Halves(NamedTuple):
    """`first` gives the results, and then the values to save. `second` gives the results' tangents.

    It takes those at the indices `reads` among the operands, all that `first` gives, and the operands' tangents.
    It `saves_less` if it computes a large value again that JAX would have saved.
    """

    first: Any
    second: Any
    reads: tuple[int, ...]
    saves_less: bool


def recomputing(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that gives tangents. Only its arguments are saved, and not the masks and slopes that follow."""
    if jax.config.jax_remat3:  # type: ignore[attr-defined]
        return function  # That checkpoint cannot be transposed.
    return jax.checkpoint(function, prevent_cse=False, policy=_saves_nothing)


def is_recomputing(equation: JaxprEqn) -> bool:
    return equation.params.get("policy") is _saves_nothing


def _saves_nothing(*_: Any, **__: Any) -> bool:
    return False


@lru_cache(maxsize=256)
def halves_of(body: Any, changing: tuple[int, ...]) -> Halves:
    """For a closed jaxpr, of whose operands those at these indices have tangents."""

    def derivative(operands: list[Any], tangents: list[Any]) -> Any:
        def run(*own: Any) -> list[Any]:
            given = dict(zip(changing, own, strict=True))
            return evaluated(body, *(given.get(index, each) for index, each in enumerate(operands)))

        return jax.jvp(run, [operands[index] for index in changing], tangents)

    types = [body.in_avals[index].to_tangent_aval() for index in changing]
    whole, flat = jax.make_jaxpr(derivative)(body.in_avals, types).jaxpr, Equations(inlines=True)
    for equation in whole.eqns:
        flat.add(equation)
    (equations, outputs), count = flat.program(whole.outvars), len(body.in_avals)
    operands, tangents = whole.invars[:count], whole.invars[count:]
    results, changes = outputs[: len(body.out_avals)], outputs[len(body.out_avals) :]

    linear, plain = set(tangents), list[JaxprEqn]()
    for equation in equations:
        if linear.isdisjoint(variables(equation.invars)):
            plain.append(equation)
        else:
            linear.update(equation.outvars)
    read = (each for equation in equations if equation.outvars[0] in linear for each in equation.invars)
    residuals = [*dict.fromkeys(each for each in variables([*read, *changes]) if each not in linear)]
    given = {*operands, *variables(results)}
    saved = [each for each in fewest_bytes(residuals, plain, given, _is_cheap) if each not in given]
    known = [*operands, *results, *saved, *tangents]
    rest = between(known, equations, changes)
    needed = {*variables(changes), *(each for equation in rest for each in variables(equation.invars))}
    reads = {each: index for index, each in enumerate(known) if isinstance(each, Var) and each in needed}
    return Halves(
        closed(operands, Program(between(operands, equations, [*results, *saved]), [*results, *saved])),
        closed([*reads], _without_checkpoints(Program(rest, changes))),
        tuple(reads.values()),
        any(each not in reads and type_of(each).size == type_of(results[0]).size for each in residuals),
    )


def _without_checkpoints(program: Program) -> Program:
    """The whole half gets one. JAX would give an inner one wrong types under a vmap with `spmd_axis_name`."""
    written = Equations(inlines=False)
    for each in program.equations:
        written.open(each, each.params["jaxpr"]) if is_recomputing(each) else written.add(each)
    return written.program(program.results)


def _is_cheap(equation: JaxprEqn) -> bool:
    return is_pointwise(equation) or (Trait.RENAMES | Trait.EXACT) in row_of(equation).traits
