"""A primitive that holds a `scan` with our calls in it, so that it can be lowered with its stacks in place.

Its derivatives are those of the scan.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, no_effects
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxconv.fusion.jaxprs.atoms import type_of
from jaxconv.fusion.jaxprs.equations import Equations, Program, closed
from jaxconv.fusion.jaxprs.notes import note_of, noted
from jaxconv.fusion.jaxprs.splicing import for_checkify
from jaxconv.fusion.loops.in_place import InPlace
from jaxconv.fusion.loops.invariants import with_invariants_outside
from jaxconv.fusion.loops.scans import Scan
from jaxconv.internals import is_mapped, partitioned_devices
from jaxconv.ops import group
from jaxconv.ops.casts import is_served
from jaxconv.ops.convolution import Options
from jaxconv.ops.widths import evaluated, keeping_all_of, keeps_widths, lowered, types_in
from jaxconv.plan import UnservedError, require
from jaxconv.runtime import device

LOOP = Primitive("jaxconv_loop")
LOOP.multiple_results = True


def held(equation: JaxprEqn, options: Options) -> list[JaxprEqn]:
    """The equations to put in the place of a scan. Any other stays."""
    if equation.primitive is not lax.scan_p:
        return [equation]
    try:
        scan = _checked(equation)
    except UnservedError as reason:
        return [noted(equation, note_of(equation) or f"XLA copies each slice, as {reason}")]
    operands, results = ([Var(each.aval) for each in atoms] for atoms in (equation.invars, equation.outvars))
    jaxpr = closed(operands, Program([equation.replace(invars=[*operands], outvars=results)], results))
    loop = scan.bare.equation.replace(primitive=LOOP, params={"jaxpr": jaxpr, "options": options}, effects=no_effects)
    return [loop, for_checkify(scan.bare.equation, partial(evaluated, jaxpr), equation.invars)]


def _checked(equation: JaxprEqn) -> Scan:
    """XLA might shard a stack otherwise than a call needs it, and would then move all of it in each iteration."""
    scan, meshes = Scan.of(equation), [type_of(each).sharding.mesh for each in (*equation.invars, *equation.outvars)]
    require(not any(each.explicit_axes for each in meshes), "the loop may be sharded")
    require(0 < equation.params["unroll"] < scan.length, "the loop is unrolled")
    return scan


def in_place(equation: JaxprEqn) -> InPlace | None:
    """For one of the equations that the primitive holds."""
    try:
        scan = _checked(equation) if equation.primitive is lax.scan_p else None
    except UnservedError:
        return None
    return scan and InPlace(scan)


def as_lowered(jaxpr: Any) -> Program:
    """What the primitive holds, with the work that does not change ahead of the scan. A vmap adds other equations."""
    program = Program(jaxpr.jaxpr.eqns, jaxpr.jaxpr.outvars)
    return with_invariants_outside(program, lambda equation: equation.primitive is lax.scan_p)


def lower(ctx: mlir.LoweringRuleContext, *values: Any, jaxpr: Any, options: Options, on_cuda: bool) -> Any:
    is_ours = on_cuda and is_served(options) and partitioned_devices(ctx.module_context.axis_context) == 1
    with keeping_all_of(jaxpr.jaxpr):
        (equations, results), written = as_lowered(jaxpr), Equations(inlines=False, merges=False)
        for equation in equations:
            if is_ours and (loop := in_place(equation)):
                loop.write(written, device.target_gpu(options.target))
            else:
                written.add(equation)
        own = jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=written.list, outvars=written.read(results)))
    return lowered(partial(evaluated, own), ctx, values, *types_in(jaxpr.jaxpr))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, options: Options) -> Any:
    return group.jvp_of(partial(evaluated, jaxpr), primals, tangents)


def _partial_eval(trace: Any, *operands: Any, **parameters: Any) -> Any:
    return group.partial_eval_of(LOOP, partial(evaluated, parameters["jaxpr"]), trace, operands, parameters)


@keeps_widths
def _batch(axis: Any, operands: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Any, options: Options) -> Any:
    """A result that does not vary along the axis stays so, as the scan's would."""
    places: list[int | None] = []

    def run(*arrays: jax.Array) -> list[list[jax.Array]]:
        results = evaluated(jaxpr, *arrays)
        places.extend(0 if is_mapped(each) else None for each in results)
        return [[each for each, own in zip(results, places, strict=True) if own == place] for place in (0, None)]

    def mapped(*arrays: jax.Array) -> list[jax.Array]:
        settings = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
        varying, same = map(iter, jax.vmap(run, tuple(axes), [0, None], **settings)(*arrays))
        return [next(same if each is None else varying) for each in places]

    return LOOP.bind(*operands, jaxpr=jax.make_jaxpr(mapped)(*operands), options=options), places


def _without_dead_code(wanted: list[bool], *given: Any) -> tuple[list[bool], JaxprEqn | None]:
    """From JAX 0.12.2 on, the equation comes after a further argument."""
    equation = given[-1]
    if not any(wanted):
        return [False] * len(equation.invars), None
    whole = equation.params["jaxpr"]
    jaxpr, read = partial_eval.dce_jaxpr(whole.jaxpr, wanted)
    operands, results = [*compress(equation.invars, read)], [*compress(equation.outvars, wanted)]
    parameters = equation.params | {"jaxpr": ClosedJaxpr(jaxpr, whole.consts)}
    return read, equation.replace(invars=operands, outvars=results, params=parameters)


LOOP.def_impl(lambda *operands, jaxpr, options: evaluated(jaxpr, *operands))
LOOP.def_abstract_eval(lambda *_, jaxpr, options: jaxpr.out_avals)
ad.primitive_jvps[LOOP] = _jvp
batching.fancy_primitive_batchers[LOOP] = _batch
partial_eval.custom_partial_eval_rules[LOOP] = _partial_eval
partial_eval.dce_rules[LOOP] = _without_dead_code
mlir.register_lowering(LOOP, partial(lower, on_cuda=False))
mlir.register_lowering(LOOP, partial(lower, on_cuda=True), platform="cuda")
