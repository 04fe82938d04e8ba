"""A primitive that holds a layer as plain JAX. `accelerate` opens it, and otherwise it is fused as it is lowered.

Its derivative is another such layer, which also gives the values to save, and plain JAX for the tangents.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxconv.fusion.jaxprs.splicing import jitted
from jaxconv.fusion.layers.halves import halves_of, recomputing
from jaxconv.ops.convolution import Options
from jaxconv.ops.widths import evaluated, keeps_widths

LAYER = Primitive("jaxconv_layer")
LAYER.multiple_results = True


class Mapped(NamedTuple):
    """The arguments of one vmap."""

    in_axes: tuple[int | None, ...]
    spmd_axis_name: Any


@dataclass(frozen=True)
class Layer:
    """`body` is a closed jaxpr for one element. `maps` has the vmaps around it, outermost first."""

    body: Any
    options: Options
    maps: tuple[Mapped, ...] = ()

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        return _mapped(partial(evaluated, self.body), self.maps)(*operands)

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        return LAYER.bind(*operands, layer=self, jaxpr=_traced(Layer.run, self, operands) if self.maps else self.body)

    def __repr__(self) -> str:
        return "..."


def as_layer(function: Callable[..., Any], settings: Hashable, options: Options, *operands: Any) -> list[jax.Array]:
    """`function(settings, *operands)`, which gives a list of arrays."""
    return Layer(_traced(function, settings, operands), options).bind(*operands)


def _traced(function: Callable[..., Any], settings: Hashable, operands: Sequence[Any]) -> Any:
    with jax.disable_jit(False):
        return jitted(function).trace(settings, *map(jax.typeof, operands)).jaxpr


def _mapped(function: Callable[..., Any], maps: Sequence[Mapped]) -> Callable[..., Any]:
    for each in reversed(maps):
        function = jax.vmap(function, **each._asdict())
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

    maps = [each._replace(in_axes=read(each.in_axes, [0] * len(outputs), each.in_axes)) for each in layer.maps]
    changes = recomputing(_mapped(partial(evaluated, second), maps))(*read(operands, outputs, tangents))
    return outputs[: len(changes)], changes


@keeps_widths
def _batch(axis: Any, operands: Sequence[Any], axes: Sequence[int | None], *, layer: Layer, jaxpr: Any) -> Any:
    if all(each is None for each in axes):
        return layer.bind(*operands), [None] * len(jaxpr.out_avals)
    return replace(layer, maps=(Mapped(tuple(axes), axis.spmd_name), *layer.maps)).bind(*operands), [0] * len(
        jaxpr.out_avals
    )


LAYER.def_impl(_eager)
LAYER.def_abstract_eval(lambda *_, layer, jaxpr: jaxpr.out_avals)
ad.primitive_jvps[LAYER] = _jvp
batching.fancy_primitive_batchers[LAYER] = _batch
