"""The derivatives of a fused layer, which save less than those of its record would, and its custom_vjp."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from jaxconv.layer import GELU_CUBIC, GELU_LINEAR, LEAKY_SLOPE, Activation, Layer, layer_epilogue
from jaxconv.ops import primitives
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.epilogue import evaluate, wide
from jaxconv.ops.fused import Fusion, Meaning
from jaxconv.ops.widths import keeps_widths
from jaxconv.problem import Pass


def _gelu(z: jax.Array) -> jax.Array:
    """The gate is 0 or 1 long before 30. Beyond that its slope would be 0 times infinity."""
    clipped = jnp.clip(z, -30, 30)
    return z * jax.nn.sigmoid(clipped * (GELU_LINEAR + GELU_CUBIC * clipped * clipped))


# The functions of jaxconv/layer.py, with the derivatives that jax.nn gives them.
ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    Activation.IDENTITY: lambda z: z,
    Activation.RELU: jax.nn.relu,
    Activation.LEAKY_RELU: lambda z: jnp.where(z < 0, LEAKY_SLOPE * z, abs(z)),
    Activation.GELU: _gelu,
    Activation.SILU: jax.nn.silu,
}
_NEED_THEIR_SUM = (Activation.GELU, Activation.SILU)  # Their results do not tell their derivatives.


class Addends(NamedTuple):
    bias: Any = None
    residual: Any = None


class Outputs(NamedTuple):
    """`kept` is the activation's argument. `statistics` has a row for the mean and one for the variance."""

    result: Any
    kept: Any = None
    statistics: Any = None


def kept_rounded(values: jax.Array) -> jax.Array:
    """The same values. Otherwise XLA drops a rounding that a widening follows, and stores the wide ones."""
    return jax.lax.reduce_precision(values, jnp.finfo(wide(values.dtype)).nexp, jnp.finfo(values.dtype).nmant)


def named(layer: Layer, results: Sequence[Any]) -> Outputs:
    return Outputs(results[0], results[1] if layer.keeps_sum else None, results[-1] if layer.statistics else None)


def unfused(layer: Layer, out_dtype: np.dtype, sums: jax.Array, addends: Sequence[jax.Array]) -> list[jax.Array]:
    """The layer's results from its wide sums."""
    z = sum((jnp.broadcast_to(addend.astype(sums.dtype), sums.shape) for addend in addends), sums)
    ending = layer_epilogue(Layer(statistics=layer.statistics), out_dtype.name)
    activated = ACTIVATIONS[layer.activation](z)
    result, *statistics = evaluate(ending, activated, ()) if ending else [activated.astype(out_dtype)]
    return [result, *[z.astype(out_dtype)] * layer.keeps_sum, *statistics]


def fusion_of(layer: Layer, kind: Pass, convolution: Convolution, out_dtype: np.dtype) -> Fusion:
    return Fusion(kind, replace(convolution, epilogue=layer_epilogue(layer, out_dtype.name)), out_dtype, AsLayer(layer))


@dataclass(frozen=True)
class AsLayer(Meaning):
    layer: Layer

    def finish(self, fusion: Fusion, sums: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return unfused(self.layer, fusion.out_dtype, sums, operands)

    def jvp(self, fusion: Fusion, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        results, needed = _bind_for_tangents(fusion, *operands)
        return results, _tangents(fusion, jax.typeof(results[0]), operands, needed, tangents)


def _layer(fusion: Fusion) -> Layer:
    return cast(AsLayer, fusion.meaning).layer


def _bind_for_tangents(fusion: Fusion, *operands: Any) -> tuple[list[jax.Array], Outputs]:
    """The results, and those values that their tangents depend on."""
    layer = _layer(fusion)
    keeping = replace(layer, keeps_sum=layer.keeps_sum or layer.activation in _NEED_THEIR_SUM)
    outputs = named(keeping, fusion_of(keeping, fusion.kind, fusion.convolution, fusion.out_dtype).bind(*operands))
    has_sign = layer.activation in (Activation.RELU, Activation.LEAKY_RELU)
    needed = outputs if has_sign or layer.statistics else outputs._replace(result=None)
    return jax.tree.leaves(outputs._replace(kept=outputs.kept if layer.keeps_sum else None)), needed


def _tangents(fusion: Fusion, like: Any, operands: Sequence[Any], needed: Outputs, changes: Sequence[Any]) -> Any:
    """`changes` are the tangents of the operands, or None. `like` has the type of the result."""
    pairs = [(changes[0], operands[1]), (operands[0], changes[1])]
    plain = partial(primitives.bind, fusion.kind, fusion.convolution.unfused, like.dtype)
    terms = [plain(*pair) for pair, change in zip(pairs, changes, strict=False) if change is not None]
    sums = sum(terms[1:], terms[0]) if terms else ad.zeros_like_aval(like)
    rest: Any = partial(_epilogue_tangents, _layer(fusion))
    for carriers in reversed(fusion.convolution.mapped):
        rest = jax.vmap(rest, (0, 0, fusion.convolution.operand_axes(carriers)))
    # With the checkpoint, linearisation saves the outputs and not the masks and slopes that follow from them. That of
    # `jax_remat3` cannot be transposed.
    if not jax.config.jax_remat3:  # type: ignore[attr-defined]
        rest = jax.checkpoint(rest, prevent_cse=False)
    return rest(needed, sums, list(changes[2:]))


def _epilogue_tangents(layer: Layer, outputs: Outputs, sums: jax.Array, addends: Sequence[Any]) -> list[jax.Array]:
    """Those of one element's results, from those of its sums and addends. Its transpose is the backward pass."""
    dtype = sums.dtype
    for addend in jax.tree.leaves(addends):
        # A bias is broadcast in the wide type, so that its gradient is summed in it.
        sums += jnp.broadcast_to(addend if addend.ndim > 1 else addend.astype(wide(dtype)), sums.shape).astype(dtype)
    if layer.bias and addends[0] is not None:
        sums = kept_rounded(sums)  # Transposed, it feeds both the bias's sum and the two passes.

    result = sums
    if layer.activation is Activation.RELU:
        result = jnp.where(outputs.result > 0, sums, 0)
    elif layer.activation is Activation.LEAKY_RELU:
        result = (sums.astype(wide(dtype)) * jnp.where(jnp.signbit(outputs.result), LEAKY_SLOPE, 1)).astype(dtype)
    elif layer.activation in _NEED_THEIR_SUM:
        kept = outputs.kept.astype(wide(dtype))
        slope = jax.jvp(ACTIVATIONS[layer.activation], (kept,), (jnp.ones_like(kept),))[1]
        result = (sums.astype(slope.dtype) * slope).astype(dtype)

    tangents = [result, *[sums] * layer.keeps_sum]
    if layer.statistics:
        change, pixels = result.astype(outputs.statistics.dtype), tuple(range(result.ndim - 1))
        distance = outputs.result.astype(change.dtype) - jnp.broadcast_to(outputs.statistics[0], change.shape)
        tangents.append(jnp.stack([change.mean(pixels), 2 * (distance * change).mean(pixels)]))
    return tangents


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def bind_with_vjp(fusion: Fusion, *operands: jax.Array) -> list[jax.Array]:
    """`fusion.bind` as a custom_vjp. Its rules bind the primitives, so they can be differentiated again."""
    return fusion.bind(*operands)


def _vjp_forward(fusion: Fusion, *operands: CustomVJPPrimal) -> tuple[list[jax.Array], Any]:
    """An operand of the pass is saved only if the other one needs a cotangent."""
    results, needed = _bind_for_tangents(fusion, *(operand.value for operand in operands))
    saved = [own.value if other.perturbed else None for own, other in (operands[:2], operands[1::-1])]
    types = _Types(jax.typeof(operand.value) if operand.perturbed else None for operand in operands)
    return results, (saved, needed, types)


@keeps_widths
def _vjp_backward(fusion: Fusion, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    saved, needed, types = residuals
    filled = [ad.zeros_like_aval(each.aval) if isinstance(each, SymbolicZero) else each for each in cotangents]
    linear = partial(_tangents, fusion, jax.typeof(filled[0]), saved, needed)
    return tuple(jax.linear_transpose(linear, list(types))(filled)[0])


@jax.tree_util.register_static
class _Types(tuple[Any, ...]):
    """The types of the operands that need a cotangent, as a residual that holds no array."""


bind_with_vjp.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
