"""Has a sweep store an image with its padding, where that is cheaper than the strips of the passes that read it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from jax.extend.core import JaxprEqn

from jaxconv.addressing import Pick, Pooling, Window
from jaxconv.costs import Costs, Decision
from jaxconv.fusion.assign.graph import is_regular_pass
from jaxconv.fusion.indexing.frames import renaming
from jaxconv.fusion.jaxprs.atoms import bytes_of, shape_of, type_of, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, readers_of
from jaxconv.fusion.jaxprs.pending import PENDING_WINDOW, pending
from jaxconv.fusion.jaxprs.pointwise import is_pointwise
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.kernels.sweep.cells import is_held
from jaxconv.ops.borders import on_copy_axes, strips_us
from jaxconv.ops.pooling import pooled
from jaxconv.ops.primitives import KINDS
from jaxconv.plan import UnservedError, require
from jaxconv.problem import Pass

_MARGIN = 1.1  # The padded image takes more memory, so it must be clearly faster.


def with_padded_stores(program: Program, costs: Costs) -> Program:
    """A data gradient keeps its strips, because its epilogue needs the finished sums."""
    if not any(map(_reads_filled, program.equations)):
        return program
    written, swept, readers = Equations(inlines=False), _after_sums(program), readers_of(*program)
    for equation in program.equations:
        if _reads_filled(equation) and (x := variables(equation.invars)[0]) in swept:
            with suppress(UnservedError):
                stays = any(len(readers[each]) > 1 for each in swept[x]) or not all(map(_reads_filled, readers[x]))
                written.add(copy := _padded_copy(equation, costs, sum(map(_reads_filled, readers[x])), stays=stays))
                own = equation.params["convolution"]
                plain = replace(own, axes=on_copy_axes(own.axes, own.fills), fills=())
                operands = [*copy.outvars, *equation.invars[1:]]
                written.add(equation.replace(invars=operands, params=equation.params | {"convolution": plain}))
                continue
        written.add(equation)
    return written.program(program.results)


def _reads_filled(equation: JaxprEqn | None) -> bool:
    if not equation:
        return False
    is_filled = equation.primitive in KINDS and equation.params["convolution"].fills
    return bool(is_filled) and KINDS[equation.primitive] is not Pass.BACKWARD_DATA and is_regular_pass(equation)


def _after_sums(program: Program) -> dict[Any, list[Any]]:
    """The values that follow pointwise from a sum that is taken after their last pass. No epilogue can give those.

    Each has those of which it is a renaming.
    """
    latest: dict[Any, tuple[int, bool]] = {}  # How many passes lead to a value, and whether a sum follows them.
    found: dict[Any, list[Any]] = {}
    for equation in program.equations:
        depth, waits = max((latest.get(each, (0, False)) for each in variables(equation.invars)), default=(0, False))
        is_pass = equation.primitive in KINDS
        own = (depth + 1, False) if is_pass else (depth, waits or name_of(equation) == "reduce_sum")
        latest.update(dict.fromkeys(equation.outvars, own))
        if depth and waits and is_pointwise(equation):
            found[equation.outvars[0]] = []
        elif renaming(equation) and (source := equation.invars[0]) in found:
            found[equation.outvars[0]] = [source, *found[source]]
    return found


def _padded_copy(equation: JaxprEqn, costs: Costs, passes: int, *, stays: bool) -> JaxprEqn:
    """All the `passes` that read x get the same answer. If x `stays` for other readers, the sweep stores it twice."""
    convolution, x = equation.params["convolution"], equation.invars[0]
    windows = [*map(Window, shape_of(x))]
    for axis, fill in enumerate(convolution.fills, len(convolution.mapped) + 1):
        size = len(fill.before) + shape_of(x)[axis] + len(fill.after)
        windows[axis] = Window(size, low=len(fill.before), before=fill.before, after=fill.after)
    padding = Pooling(Pick.MAXIMUM, tuple(windows))
    require(is_held(padding) and convolution.division.cuts == 1, "no sweep can store this padding")
    problem = convolution.problem(KINDS[equation.primitive], [*map(type_of, equation.invars)], type_of(x).dtype)
    copy = pending(equation, pooled, padding, [x], primitive=PENDING_WINDOW)
    added_bytes = bytes_of(copy.outvars[0]) - bytes_of(x) * (not stays)
    forward = replace(problem, kind=Pass.FORWARD)
    ours_us = passes * costs.call_us(replace(forward, axes=on_copy_axes(convolution.axes, convolution.fills)))
    without_us = passes * (costs.call_us(forward) + strips_us(forward, convolution, costs))
    ours_us += costs.copy_us(added_bytes) - costs.launches_us(1)
    costs.check_pays(Decision.PADDED_STORE, _MARGIN * ours_us, without_us)
    return copy
