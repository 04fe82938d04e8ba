"""A pass and all that its epilogue took in, as one equation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun

from jaxconv.epilogue import Action, Epilogue, Sink
from jaxconv.fusion import frames
from jaxconv.fusion.calls import here, typed_like
from jaxconv.fusion.graph import Node
from jaxconv.fusion.records import Record
from jaxconv.fusion.sweeps import sweep_filter
from jaxconv.fusion.views import View
from jaxconv.ops import group
from jaxconv.ops.epilogue import merged
from jaxconv.ops.fused import Fusion
from jaxconv.ops.primitives import KINDS
from jaxconv.problem import Pass

_CAN_FAIL = ("log", "log1p", "power", "rsqrt", "sqrt")


class Result(NamedTuple):
    """One of the group's, from that of the sink `place`. It is a store with a `frame`, or the reduction `wanted`."""

    place: int
    frame: View | None
    wanted: Sink


@dataclass(frozen=True)
class Group:
    """A function from the pass's operands and the record's leaves, as the program has them, to the results.

    A sweep has no such operands, and its first leaf is its x.
    """

    fusion: Fusion
    leaves: tuple[tuple[View, tuple[int, ...]], ...]
    results: tuple[Result, ...]

    @staticmethod
    def of(result: Node, record: Record) -> "Group":
        assert result.equation
        convolution = replace(record.convolution, spent=record.spent)
        if convolution.is_sweep:
            fusion = Fusion(Pass.FORWARD, convolution, record.inputs[0].node.aval.dtype)
        else:
            fusion = Fusion(KINDS[result.equation.primitive], convolution, result.aval.dtype)
        results = (
            Result(place, node.frame, Sink(node.action, 0, per_example=node.per_example))
            for place, node in zip(record.places, record.outputs, strict=True)
        )
        return Group(fusion, tuple((leaf.frame, leaf.axes) for leaf in record.inputs), tuple(results))

    def run(self, *arrays: jax.Array) -> list[jax.Array]:
        convolution, own = self.fusion.convolution, len(arrays) - len(self.leaves)
        operands = [
            *arrays[:own],
            *(frames.spread(*how, leaf) for how, leaf in zip(self.leaves, arrays[own:], strict=True)),
        ]
        if convolution.is_sweep:
            operands.insert(1, jnp.ones_like(operands[0], shape=sweep_filter(convolution, operands[0]).shape))
        shape = convolution.result_shape(self.fusion.kind, operands[:2], self.fusion.out_dtype)
        sinks = self.fusion.bind(*operands)
        return [self._result(each, sinks[each.place], shape) for each in self.results]

    def _result(self, result: Result, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if result.frame:
            return frames.gathered(result.frame, range(array.ndim), array)
        sink, batch = self.fusion.epilogue.sinks[result.place], len(self.fusion.convolution.mapped)
        if sink.per_example and not result.wanted.per_example:
            array = merged(sink.action, array, (batch,))
        if sink.action is Action.MOMENTS and result.wanted.action is Action.SUM:
            array = jnp.unstack(array, axis=-2)[0] * float(prod(shape[batch + result.wanted.per_example : -1]))
        return array


_fused = jax.jit(Group.run, static_argnums=0)


def group_jaxpr(result: Node | None, record: Record) -> tuple[Any, list[Node]]:
    """A jaxpr that gives the record's outputs, and the values that it takes. `result` is the pass that frames them."""
    assert result
    assert result.equation
    passes, outputs = [result] * (not record.convolution.is_sweep), record.outputs
    inputs = [*(node for each in passes for node in each.inputs), *(leaf.node for leaf in record.inputs)]
    avals, written = [each.aval for each in inputs], partial(_as_written, passes, record)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        arrays = tuple(map(here, arrays))
        fused = _fused.trace(Group.of(result, record), *map(jax.typeof, arrays)).jaxpr
        results = group.bind(fused, written, *arrays)
        # checkify looks for NaN and for division by zero in equations that jit otherwise drops.
        if _can_fail(record.epilogue):
            jax.jit(lambda *arrays: [written(*map(lax.stop_gradient, arrays))][:0])(*arrays)
        else:
            _checked(*results)
        return [typed_like(each, node.aval) for each, node in zip(results, outputs, strict=True)]

    with result.equation.ctx.manager, jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(run)(*avals).jaxpr
    return jaxpr, inputs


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


def _as_written(passes: Sequence[Node], record: Record, *arrays: jax.Array) -> list[jax.Array]:
    """The results from the equations that the group replaced. A value may be a leaf twice, in two frames."""
    own = [Var(node.aval) for each in passes for node in each.inputs]
    given = dict(zip((*own, *(leaf.node.atom for leaf in record.inputs)), arrays, strict=True))
    nodes = sorted((node for node in record.replaced if node.atom not in given), key=lambda node: node.index)
    equations = [
        *(each.equation.replace(invars=[*own]) for each in passes if each.equation),
        *(node.equation for node in nodes),
    ]
    information = jax.api_util.debug_info("jaxconv", _as_written, (), {}).with_unknown_names()
    jaxpr = Jaxpr((), [*given], [node.atom for node in record.outputs], equations, debug_info=information)  # type: ignore[arg-type]
    results = jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))(*(typed_like(each, atom.aval) for atom, each in given.items()))
    return [here(lax.convert_element_type(each, each.dtype)) for each in results]
