"""A primitive that holds a layer as plain JAX. `accelerate` opens it, and otherwise it is fused as it is lowered.

Its derivative is another such layer, which also gives the values to save, and plain JAX for the tangents.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching

from jaxconv.fusion.jaxprs.splicing import jitted
from jaxconv.fusion.layers.halves import halves_of
from jaxconv.ops.convolution import Options
from jaxconv.ops.widths import evaluated, keeps_widths

LAYER = Primitive("jaxconv_layer")
LAYER.multiple_results = True

Axes = tuple[int | None, ...]


@dataclass(frozen=True)
class Layer:
    """`body` is a closed jaxpr for one element. `axes` has the operands' axes for each vmap, outermost first."""

    body: Any
    options: Options
    axes: tuple[Axes, ...] = ()

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        return _mapped(partial(evaluated, self.body), self.axes)(*operands)

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        return LAYER.bind(*operands, layer=self, jaxpr=_traced(Layer.run, self, operands) if self.axes else self.body)

    def __repr__(self) -> str:
        return "..."


def as_layer(function: Callable[..., Any], settings: Hashable, options: Options, *operands: Any) -> list[jax.Array]:
    """`function(settings, *operands)`, which gives a list of arrays."""
    return Layer(_traced(function, settings, operands), options).bind(*operands)


def recomputing(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that gives tangents. Only its arguments are saved, and not the masks and slopes that follow."""
    if jax.config.jax_remat3:  # type: ignore[attr-defined]
        return function  # That checkpoint cannot be transposed.
    return jax.checkpoint(function, prevent_cse=False, policy=_saves_nothing)


def is_spent(equation: JaxprEqn) -> bool:
    """Whether it is what `recomputing` leaves after differentiation, which XLA would only inline."""
    return equation.params.get("policy") is _saves_nothing and equation.params["differentiated"]


def _saves_nothing(*_: Any, **__: Any) -> bool:
    return False


def _traced(function: Callable[..., Any], settings: Hashable, operands: Sequence[Any]) -> Any:
    with jax.disable_jit(False):
        return jitted(function).trace(settings, *map(jax.typeof, operands)).jaxpr


def _mapped(function: Callable[..., Any], axes: Sequence[Axes]) -> Callable[..., Any]:
    for each in reversed(axes):
        function = jax.vmap(function, each)
    return function


@keeps_widths
def _eager(*operands: jax.Array, layer: Layer, jaxpr: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jitted(Layer.bind)(layer, *operands)


@keeps_widths
def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, layer: Layer, jaxpr: Any) -> tuple[Any, Any]:
    changing = tuple(index for index, each in enumerate(tangents) if not isinstance(each, ad.Zero))
    first, second, reads, _ = halves_of(layer.body, changing)
    outputs = replace(layer, body=first).bind(*operands)

    def read(of_operands: Sequence[Any], of_outputs: Sequence[Any], of_tangents: Sequence[Any]) -> tuple[Any, ...]:
        known = [*of_operands, *of_outputs, *(of_tangents[index] for index in changing)]
        return tuple(known[index] for index in reads)

    axes = [read(each, [0] * len(outputs), each) for each in layer.axes]
    changes = recomputing(_mapped(partial(evaluated, second), axes))(*read(operands, outputs, tangents))
    return outputs[: len(changes)], changes


@keeps_widths
def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, layer: Layer, jaxpr: Any) -> tuple[Any, Any]:
    return replace(layer, axes=(tuple(axes), *layer.axes)).bind(*operands), [0] * len(jaxpr.out_avals)


LAYER.def_impl(_eager)
LAYER.def_abstract_eval(lambda *_, layer, jaxpr: jaxpr.out_avals)
ad.primitive_jvps[LAYER] = _jvp
batching.primitive_batchers[LAYER] = _batch
