"""A primitive that runs a fused pass, and whose derivatives are those of the equations that the pass replaced.

A `custom_jvp` cannot do this: under vmap, JAX assumes that the function and its rule map each result along one axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, Var, no_effects, set_current_trace
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxconv.internals import partitioned_devices
from jaxconv.ops.widths import evaluated, keeping, keeps_widths, lowered

GROUP = Primitive("jaxconv_group")
GROUP.multiple_results = True

Function = Callable[..., Sequence[jax.Array]]


@dataclass(frozen=True)
class _Written:
    """The functions do not count for equality, as they follow from the jaxpr. JAX lowers equal equations once.

    If the jaxpr is only for `on_one_device`, a program that XLA partitions runs the `function` in its place.
    """

    function: Function = field(compare=False)
    separate: Function | None = field(default=None, compare=False)
    on_one_device: bool = False

    def __repr__(self) -> str:
        return "..."


def equation(
    place: JaxprEqn, fused: Any, written: Function, atoms: Sequence[Any], *, on_one_device: bool = False
) -> JaxprEqn:
    """One that stands where `place` is. `fused` is a closed jaxpr, and gives the same results as `written`."""
    parameters = {"jaxpr": fused, "written": _Written(written, on_one_device=on_one_device)}
    results = [*map(Var, fused.out_avals)]
    return place.replace(invars=[*atoms], outvars=results, primitive=GROUP, params=parameters, effects=no_effects)


def bind_separate(fused: Function, written: Function, *operands: Any, on_one_device: bool = False) -> list[jax.Array]:
    """For functions of arrays of any shapes, whose results each follow element by element from their own operand."""
    jaxpr = jax.make_jaxpr(fused)(*map(jax.typeof, operands))
    return GROUP.bind(*operands, jaxpr=jaxpr, written=_Written(written, fused, on_one_device))


def _run(*operands: jax.Array, jaxpr: Any, written: _Written) -> list[jax.Array]:
    return evaluated(jaxpr, *operands)


@keeps_widths
def jvp_of(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """A tangent that JAX knows to be zero stays so. As an array it would cost passes, and make NaN of an infinity."""
    changing = {index: each for index, each in enumerate(tangents) if not isinstance(each, ad.Zero)}
    reached: list[bool] = []

    def run(values: dict[int, jax.Array]) -> Sequence[jax.Array]:
        results = function(*(values.get(index, each) for index, each in enumerate(primals)))
        reached.extend(isinstance(each, ad.JVPTracer) and not isinstance(each.tangent, ad.Zero) for each in results)
        return results

    results, changes = jax.jvp(run, ({index: primals[index] for index in changing},), (changing,))
    zeros = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results)
    return results, [change if own else zero for own, change, zero in zip(reached, changes, zeros, strict=True)]


@keeps_widths
def _batch(axis: Any, operands: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Any, written: _Written) -> Any:
    if written.separate:
        return bind_separate(written.separate, written.function, *operands, on_one_device=written.on_one_device), axes
    if all(each is None for each in axes):
        return GROUP.bind(*operands, jaxpr=jaxpr, written=written), [None] * len(jaxpr.out_avals)
    mapped = partial(jax.vmap, in_axes=tuple(axes), spmd_axis_name=axis.spmd_name)
    fused = jax.make_jaxpr(mapped(partial(evaluated, jaxpr)))(*operands)
    results = GROUP.bind(*operands, jaxpr=fused, written=replace(written, function=mapped(written.function)))
    return results, [0] * len(results)


def partial_eval_of(
    primitive: Primitive, function: Function, trace: Any, operands: Sequence[Any], parameters: dict[str, Any]
) -> Sequence[jax.Array]:
    """Only the function's equations can be cut into a known part and a linear one, which can be transposed."""
    if all(trace.to_jaxpr_tracer(each).is_known() for each in operands):
        return trace.default_process_primitive(primitive, operands, parameters)
    with set_current_trace(trace), keeping(operands):
        return function(*operands)


def _partial_eval(trace: Any, *operands: Any, **parameters: Any) -> Sequence[jax.Array]:
    return partial_eval_of(GROUP, parameters["written"].function, trace, operands, parameters)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, **parameters: Any) -> Any:
    if parameters["written"].on_one_device and partitioned_devices(ctx.module_context.axis_context) > 1:
        return lowered(parameters["written"].function, ctx, values)
    return lowered(partial(_run, **parameters), ctx, values)


GROUP.def_impl(_run)
GROUP.def_abstract_eval(lambda *_, jaxpr, written: jaxpr.out_avals)
ad.primitive_jvps[GROUP] = lambda primals, tangents, *, jaxpr, written: jvp_of(written.function, primals, tangents)
batching.fancy_primitive_batchers[GROUP] = _batch
partial_eval.custom_partial_eval_rules[GROUP] = _partial_eval
mlir.register_lowering(GROUP, _lower)
