"""One primitive for each pass, and the custom_vjp on top of them.

The passes are the partial derivatives of the scalar <conv(x, w), y>, so they share their rules: each is linear in both
operands, and its transpose for an operand is the pass that gives that operand.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching

from jaxconv.ops.convolution import Convolution, shaped_like
from jaxconv.ops.lowering import on_cuda, on_lax, register_lowering
from jaxconv.ops.mesh import varying_alike
from jaxconv.ops.widths import keeps_widths
from jaxconv.problem import Pass

PRIMITIVES = {kind: Primitive(f"jaxconv_{kind}") for kind in Pass}
KINDS = {primitive: kind for kind, primitive in PRIMITIVES.items()}


def tensors_of(equation: JaxprEqn) -> dict[str, Any]:
    """The operands and the result of one of the three primitives, as "x", "w" and "y"."""
    kind = KINDS[equation.primitive]
    return dict(zip((*kind.operands, kind.result), (*equation.invars, *equation.outvars), strict=True))


def bind(kind: Pass, convolution: Convolution, out_dtype: np.dtype, first: jax.Array, second: jax.Array) -> jax.Array:
    return PRIMITIVES[kind].bind(first, second, convolution=convolution, out_dtype=out_dtype)


def _bind_giving(tensor: str, convolution: Convolution, dtype: np.dtype, known: dict[str, Any]) -> jax.Array:
    kind = Pass.giving(tensor)
    return bind(kind, convolution, dtype, *(known[name] for name in kind.operands))


_bind_jitted = jax.jit(bind, static_argnums=(0, 1, 2))


@keeps_widths
def _eager(kind: Pass, *operands: jax.Array, convolution: Convolution, out_dtype: np.dtype) -> jax.Array:
    with jax.disable_jit(False):
        return _bind_jitted(kind, convolution, out_dtype, *operands)


def _abstract(kind: Pass, *operands: ShapedArray, convolution: Convolution, out_dtype: np.dtype) -> ShapedArray:
    return shaped_like(operands[0], convolution.result_shape(kind, operands, out_dtype), out_dtype)


def _transpose(kind: Pass, cotangent: Any, *operands: Any, convolution: Convolution, out_dtype: np.dtype) -> list[Any]:
    dtypes = {(each.aval if ad.is_undefined_primal(each) else each).dtype for each in operands}
    if convolution.rounded_later and not isinstance(cotangent, ad.Zero) and [each.itemsize for each in dtypes] == [2]:
        cotangent = cotangent.astype(*dtypes)  # It is that of a 16-bit result, so it need never be stored wider.
    known = {kind.result: cotangent, **dict(zip(kind.operands, operands, strict=True))}
    return [
        _bind_giving(tensor, convolution, operand.aval.dtype, known)
        if ad.is_undefined_primal(operand) and not isinstance(cotangent, ad.Zero)
        else None
        for tensor, operand in zip(kind.operands, operands, strict=True)
    ]


def _batch(
    kind: Pass, operands: Sequence[Any], axes: Sequence[int | None], *, convolution: Convolution, out_dtype: np.dtype
) -> tuple[jax.Array, int]:
    """Only records which tensors carry the new axis. Lowering folds it."""
    carriers = [kind.result, *(tensor for tensor, axis in zip(kind.operands, axes, strict=True) if axis is not None)]
    convolution = replace(convolution, mapped=("".join(sorted(carriers)), *convolution.mapped))
    moved = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)]
    return bind(kind, convolution, out_dtype, *varying_alike(moved)), 0


def _define_rules(kind: Pass, primitive: Primitive) -> None:
    primitive.def_impl(partial(_eager, kind))
    primitive.def_abstract_eval(partial(_abstract, kind))
    ad.defjvp(
        primitive,
        lambda tangent, _, second, **params: primitive.bind(tangent, second, **params),
        lambda tangent, first, _, **params: primitive.bind(first, tangent, **params),
    )
    ad.primitive_transposes[primitive] = partial(_transpose, kind)
    batching.primitive_batchers[primitive] = partial(_batch, kind)
    register_lowering(primitive, on_lax, kind=kind)
    register_lowering(primitive, on_cuda, "cuda", kind=kind)


for _kind, _primitive in PRIMITIVES.items():
    _define_rules(_kind, _primitive)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def bind_with_vjp(
    kind: Pass, convolution: Convolution, out_dtype: np.dtype, first: jax.Array, second: jax.Array
) -> jax.Array:
    """`bind` as a custom_vjp. Its rules bind the primitives, not this function, so they can be differentiated again."""
    return bind(kind, convolution, out_dtype, first, second)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Type:
    """A residual that holds no array."""

    dtype: np.dtype


def _vjp_forward(
    kind: Pass, convolution: Convolution, out_dtype: np.dtype, first: CustomVJPPrimal, second: CustomVJPPrimal
) -> tuple[jax.Array, tuple[Any, Any]]:
    """An operand is saved only if the other one needs a cotangent. So is that one's type."""
    saved = tuple(
        (other.value, _Type(operand.value.dtype)) if operand.perturbed else None
        for operand, other in ((first, second), (second, first))
    )
    return bind(kind, convolution, out_dtype, first.value, second.value), (saved[0], saved[1])


def _vjp_backward(
    kind: Pass, convolution: Convolution, out_dtype: np.dtype, saved: tuple[Any, Any], cotangent: Any
) -> tuple[jax.Array | None, ...]:
    return tuple(
        None
        if kept is None or isinstance(cotangent, SymbolicZero)
        else _bind_giving(tensor, convolution, kept[1].dtype, {kind.result: cotangent, other: kept[0]})
        for tensor, other, kept in zip(kind.operands, reversed(kind.operands), saved, strict=True)
    )


bind_with_vjp.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
