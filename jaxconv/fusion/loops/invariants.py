"""Moves work that is the same in every iteration ahead of its loop. JAX does so only as it differentiates.

Passes move before the body is fused, or an epilogue would tie them to the loop. The rest moves afterwards, because the
fuser's rules may need to see it, as they do a filter's cast.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress

from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.jaxprs.atoms import bytes_of, is_viewable, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, between, closed, leading_to
from jaxconv.fusion.jaxprs.pointwise import is_pointwise
from jaxconv.fusion.jaxprs.primitives import Kind, is_pure, row_of
from jaxconv.fusion.loops.scans import Scan
from jaxconv.ops.fused import kind_of
from jaxconv.ops.group import GROUP
from jaxconv.plan import UnservedError


def with_invariants_outside(
    program: Program, is_loop: Callable[[JaxprEqn], bool], only: Container[str] | None = None
) -> Program:
    """With `only`, just the primitives of these names move, and what leads to them or follows from them."""
    if not any(map(is_loop, program.equations)):
        return program
    written = Equations(inlines=False, merges=False)
    for equation in program.equations:
        with suppress(UnservedError):
            if is_loop(equation) and _write(Scan.of(equation), written, only):
                continue
        written.add(equation)
    return written.program(program.results)


def _write(scan: Scan, written: Equations, only: Container[str] | None) -> bool:
    """Whether there was any such work."""
    flat, inner = Equations(inlines=True, merges=False), scan.operands.arranged(scan.body.invars)
    for equation in (each for each in scan.body.eqns if only or each.outvars):  # The others are there for checkify.
        flat.add(equation)
    equations, results = flat.program(scan.body.outvars)
    worthy = _worth_storing(equations, inner.constants, only)
    inside = leading_to([each for each in equations if worthy.isdisjoint(each.outvars)], results)
    read = variables((*(each for equation in inside for each in equation.invars), *results))
    if not (moved := [each for each in dict.fromkeys(read) if each in worthy]):
        return False
    ahead = closed(inner.constants, Program(between(inner.constants, equations, moved), moved))
    values = written.inline(ahead.jaxpr, written.read(scan.operands.constants), scan.equation.source_info)
    outer = scan.operands._replace(constants=[*scan.operands.constants, *values])
    inner = inner._replace(constants=[*inner.constants, *moved])
    written.replace(scan.equation.outvars, scan.like(written, outer, inner, Program(inside, results)))
    return True


def _worth_storing(equations: Sequence[JaxprEqn], constants: Sequence[Var], only: Container[str] | None) -> set[Var]:
    """A copy may cost nothing where it is read. A pointwise value must be no larger than what it is computed from."""
    sizes = {each: bytes_of(each) for each in filter(is_viewable, constants)}  # What a reader loads for each value.
    worthy, led_to = set[Var](), set[Var]()
    for equation in equations:
        read, is_pass = variables(equation.invars), equation.primitive is GROUP or kind_of(equation)
        is_movable = is_pass or is_pure(equation) or is_pointwise(equation)
        if not (is_movable and all(map(is_viewable, equation.outvars)) and all(each in sizes for each in read)):
            continue
        loaded = sum(map(sizes.__getitem__, read))
        if only is None or equation.primitive.name in only or not led_to.isdisjoint(read):
            led_to.update(equation.outvars)
            is_larger = is_pointwise(equation) and bytes_of(equation.outvars[0]) > loaded
            worthy.update(() if is_larger or not loaded or row_of(equation).kind is Kind.MOVE else equation.outvars)
        sizes.update((each, bytes_of(each) if each in worthy else loaded) for each in equation.outvars)
    return worthy
