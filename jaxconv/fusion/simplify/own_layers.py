"""Writes `fused_conv` and our Flax layers as plain passes with pointwise work, which later stages fuse like any other.

A layer's own epilogue ends with its activation, and leaves its whole derivative to XLA.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv.epilogue import Action, Sink
from jaxconv.fusion.assign.graph import takes_epilogue
from jaxconv.fusion.jaxprs.bodies import primitives_in
from jaxconv.fusion.jaxprs.equations import Equations, Program
from jaxconv.fusion.jaxprs.splicing import inlined, typed_like
from jaxconv.internals import placement
from jaxconv.layer import Activation
from jaxconv.ops.epilogue import drained
from jaxconv.ops.fused import FUSED, Fusion
from jaxconv.ops.layer import AsLayer
from jaxconv.ops.primitives import KINDS, PRIMITIVES
from jaxconv.rewrites.route import for_instances

# Leaky ReLU's derivative reads a sign bit, which no epilogue can. Out of its checkpoint, that would be stored.
_KEEP_CLOSED = {each.name for each in (FUSED, *KINDS, lax.bitcast_convert_type_p)}


def with_plain_layers(program: Program, *, is_differentiated: bool) -> Program:
    """While a derivative may yet be taken, a layer stays whole if its own rule saves fewer arrays than JAX's would."""

    def opens(equation: JaxprEqn) -> bool:
        if equation.primitive is not FUSED or not isinstance(meaning := equation.params["meaning"], AsLayer):
            return False
        is_linear = meaning.layer.activation is Activation.IDENTITY and not meaning.layer.statistics
        return (is_differentiated or is_linear) and takes_epilogue(_as_pass(equation)) and not any(placement(equation))

    if not any(map(opens, program.equations)):
        return program
    written = Equations(inlines=True)
    for equation in program.equations:
        inputs = written.read(equation.invars)
        if opens(equation):
            settings = Fusion(**equation.params), tuple(each.aval for each in equation.outvars)
            written.replace(equation.outvars, inlined(written, equation, plain_layer, settings, inputs))
        elif _is_spent_checkpoint(equation):
            written.replace(equation.outvars, written.inline(equation.params["jaxpr"], inputs, equation.source_info))
        else:
            written.add(equation)
    return written.program(program.results)


def _as_pass(equation: JaxprEqn) -> JaxprEqn:
    primitive = PRIMITIVES[equation.params["kind"]]
    return equation.replace(
        params=equation.params | {"convolution": equation.params["convolution"].unfused},
        primitive=primitive,
        invars=equation.invars[:2],
        outvars=equation.outvars[:1],
    )


def plain_layer(settings: tuple[Fusion, Sequence[Any]], *operands: jax.Array) -> list[jax.Array]:
    """The layer's own statistics are behind a barrier, which would hide them from the later stages."""
    fusion, types = settings
    assert isinstance(fusion.meaning, AsLayer)
    layer = fusion.meaning.layer
    results = replace(fusion, meaning=AsLayer(replace(layer, statistics=False))).compose(*operands)
    if layer.statistics:
        moments = for_instances(partial(drained, Sink(Action.MOMENTS, 0)), len(fusion.convolution.mapped))
        results.append(moments(results[0].astype(types[-1].dtype)))
    return [*map(typed_like, results, types)]


def _is_spent_checkpoint(equation: JaxprEqn) -> bool:
    """A layer's derivative is in such a one. It has done its work, and XLA would only inline it."""
    given = equation.params
    is_spent = equation.primitive.name == "remat2" and given["differentiated"] and given["prevent_cse"] is False
    return (
        is_spent
        and not (equation.effects or any(placement(equation)))
        and _KEEP_CLOSED.isdisjoint(primitives_in(given))
    )
