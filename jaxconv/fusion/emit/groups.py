"""Writes each call of a schedule as equations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxconv.epilogue import Action, Epilogue, Sink
from jaxconv.fusion.assign.graph import Node
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import View
from jaxconv.fusion.jaxprs.equations import Program
from jaxconv.fusion.jaxprs.splicing import here, renamed, typed_like
from jaxconv.fusion.schedule.calls import Call
from jaxconv.fusion.schedule.expressions import Leaf
from jaxconv.fusion.schedule.steps import Placed, Schedule
from jaxconv.ops import group
from jaxconv.ops.epilogue import merged
from jaxconv.ops.fused import Fusion
from jaxconv.ops.primitives import KINDS
from jaxconv.ops.sweep import Sweeping
from jaxconv.ops.widths import evaluated

_CAN_FAIL = ("log", "log1p", "power", "rsqrt", "sqrt")


def emitted(schedule: Schedule) -> Program:
    """Each fused call becomes a `group`, which also holds the equations that it replaced."""
    equations, names = list[JaxprEqn](), dict[Var, Any]()

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [each if isinstance(each, Literal) else names.get(each, each) for each in atoms]

    for step in schedule.steps:
        if not isinstance(step, Placed):
            equations.append(step.replace(invars=read(step.invars)))
        elif (call := step.call).entry and not (call.expression or call.prologues):
            equations.append(call.entry.equation.replace(invars=read(step.invars), outvars=step.outvars))
        else:
            assert call.place.equation
            own, results = renamed(_grouped(call, step.spent), read(step.invars), call.place.equation)
            equations += own
            names.update(zip(step.outvars, results, strict=True))
    return Program(equations, read(schedule.results))


class Result(NamedTuple):
    """One of the group's, from that of the sink `place`. It is a store with a `frame`, or the reduction `wanted`."""

    place: int
    frame: View | None
    wanted: Sink


@dataclass(frozen=True)
class Group:
    """A function from the call's operands, as the program has them, to the results.

    `leaves` has the frame and the axes of each, or None if the call takes it as it is. The call runs over the `shape`,
    whose first `instances` axes come before the batch.
    """

    call: Fusion | Sweeping
    shape: tuple[int, ...]
    instances: int
    leaves: tuple[tuple[View, tuple[int, ...]] | None, ...]
    results: tuple[Result, ...]

    def run(self, *arrays: jax.Array) -> list[jax.Array]:
        operands = [frames.spread(*how, each) if how else each for how, each in zip(self.leaves, arrays, strict=True)]
        sinks = self.call.bind(*operands)
        return [self._result(each, sinks[each.place]) for each in self.results] or sinks

    def _result(self, result: Result, array: jax.Array) -> jax.Array:
        if result.frame:
            return frames.gathered(result.frame, range(array.ndim), array)
        sink, batch = self.call.epilogue.sinks[result.place], self.instances
        if sink.per_example and not result.wanted.per_example:
            array = merged(sink.action, array, (batch,))
        factor = 2.0 ** (sink.halvings - result.wanted.halvings)
        if sink.action is Action.MOMENTS and result.wanted.action is Action.SUM:
            array = jnp.unstack(array, axis=-2)[0]
            factor *= prod(self.shape[batch + result.wanted.per_example : -1])
        return array if factor == 1 else array * factor


_fused = jax.jit(Group.run, static_argnums=0)


def _renamings(node: Node) -> list[Node]:
    """Those that lead from its base to it."""
    return [] if node is node.base else [node, *_renamings(node.inputs[0])]


def _grouped(call: Call, spent: tuple[int, ...]) -> Any:
    """A jaxpr that gives the call's outputs from its operands."""
    expression, inputs, outputs = call.expression, call.inputs, call.outputs
    replaced = [*(call.entry.outputs if call.entry else ()), *(expression.replaced if expression else ())]
    for index, prologue in call.prologues.items():
        assert call.entry
        replaced += [*prologue.replaced, *_renamings(call.entry.inputs[index])]
    if call.entry:
        bound: Fusion | Sweeping = Fusion(call.kind, replace(call.convolution, spent=spent), call.result.aval.dtype)
        shape, instances = call.result.aval.shape, len(call.convolution.mapped)
    else:
        bound, shape, instances = (
            replace(call.sweeping, spent=spent),
            call.leaves[0].frame.base_shape,
            call.space.instances,
        )
    results = (
        Result(index, node.frame, Sink(node.action, 0, per_example=node.per_example, halvings=node.halvings))
        for index, node in zip(expression.places if expression else (), outputs, strict=False)
    )
    leaves = ((each.frame, each.axes) if isinstance(each, Leaf) else None for each in inputs)
    fused = Group(bound, shape, instances, tuple(leaves), tuple(results))
    written = partial(_as_written, inputs, replaced, outputs)
    epilogues = [each.epilogue for each in (expression, *call.prologues.values()) if each]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        arrays = tuple(map(here, arrays))
        results = group.bind(_fused.trace(fused, *map(jax.typeof, arrays)).jaxpr, written, *arrays)
        # checkify looks for NaN and for division by zero in equations that jit otherwise drops.
        if any(map(_can_fail, epilogues)):
            jax.jit(lambda *arrays: [written(*map(lax.stop_gradient, arrays))][:0])(*arrays)
        else:
            _checked(*results)
        return [typed_like(each, node.aval) for each, node in zip(results, outputs, strict=True)]

    with (call.entry.equation if call.entry else call.space.place).ctx.manager, jax.disable_jit(False):
        return jax.make_jaxpr(run)(*(each.aval for each in call.operands)).jaxpr


def _can_fail(epilogue: Epilogue) -> bool:
    """A division by a constant cannot."""
    divisors = [epilogue.nodes[node.inputs[1]] for node in epilogue.nodes if node.operation == "divide"]
    divides = any(each.operation != "constant" or not each.number for each in divisors)
    return divides or any(node.operation in _CAN_FAIL for node in epilogue.nodes)


@jax.jit
def _checked(*arrays: jax.Array) -> None:
    for array in map(lax.stop_gradient, arrays):
        if array.dtype != bool:
            lax.mul(array, array)


def _in_a_call(tanh: JaxprEqn) -> JaxprEqn:
    """JAX transposes tanh into two terms, which cancel where it saturates. In a call they meet each other first.

    A group moves it ahead of the value's other readers, whose smaller cotangents would be lost in those terms.
    """
    (call,) = jax.make_jaxpr(jax.jit(lax.tanh))(tanh.invars[0].aval).eqns
    return tanh.replace(primitive=call.primitive, params=call.params)


def _as_written(
    inputs: Sequence[Leaf | Node], replaced: Sequence[Node], outputs: Sequence[Node], *arrays: jax.Array
) -> list[jax.Array]:
    """The results from the equations that the group replaced. A value may be a leaf twice, in two frames."""
    atoms = [each.node.atom if isinstance(each, Leaf) else Var(each.aval) for each in inputs]
    given = dict(zip(atoms, arrays, strict=True))

    def equation(node: Node) -> JaxprEqn:
        """An operand of the pass that has no prologue is an input of its own."""
        assert node.equation
        if node.equation.primitive is lax.tanh_p:
            return _in_a_call(node.equation)
        if node.equation.primitive not in KINDS:
            return node.equation
        operands = zip(node.equation.invars, atoms, inputs, strict=False)
        return node.equation.replace(invars=[old if isinstance(each, Leaf) else new for old, new, each in operands])

    nodes = sorted({node for node in replaced if node.atom not in given}, key=lambda node: node.index)
    information = jax.api_util.debug_info("jaxconv", _as_written, (), {}).with_unknown_names()
    jaxpr = Jaxpr((), [*given], [node.atom for node in outputs], [*map(equation, nodes)], debug_info=information)
    results = evaluated(ClosedJaxpr(jaxpr, ()), *(typed_like(each, atom.aval) for atom, each in given.items()))
    return [here(lax.convert_element_type(each, each.dtype)) for each in results]
