"""A pass with an epilogue, as a fourth primitive and the custom_vjp on top of it.

It is not bilinear, so its JVP is that of the plain composition: the passes of the tangents, and then the epilogue's
derivative. Its operands are those of the pass and then the addends, and its results are the `Outputs` that exist.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxconv.ops import primitives
from jaxconv.ops.convolution import BATCH, INSTANCES, Convolution, shaped_like
from jaxconv.ops.epilogue import NEED_THEIR_SUM, Addends, Outputs, finish, needed_for_tangents, tangents, wide
from jaxconv.ops.lowering import on_cuda, on_lax, register_lowering
from jaxconv.problem import Pass

FUSED = Primitive("jaxconv_fused")
FUSED.multiple_results = True


def bind(kind: Pass, convolution: Convolution, out_dtype: np.dtype, *operands: jax.Array) -> Outputs:
    results, epilogue = (
        FUSED.bind(*operands, kind=kind, convolution=convolution, out_dtype=out_dtype),
        convolution.epilogue,
    )
    return Outputs(results[0], results[1] if epilogue.keeps_sum else None, results[-1] if epilogue.statistics else None)


def compose(kind: Pass, convolution: Convolution, out_dtype: np.dtype, *operands: jax.Array) -> Outputs:
    """What `bind` gives, from a plain pass and JAX's own operations."""
    sums = primitives.bind(kind, convolution.unfused, wide(operands[0].dtype, out_dtype), *operands[:2])
    mapped = convolution.over_mapped(
        partial(finish, convolution.epilogue, out_dtype), lambda bias: (0, Addends(bias, 0))
    )
    return mapped(sums, convolution.addends(operands[2:]))


_bind_jitted = jax.jit(bind, static_argnums=(0, 1, 2))


def _eager(*operands: jax.Array, kind: Pass, convolution: Convolution, out_dtype: np.dtype) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.tree.leaves(_bind_jitted(kind, convolution, out_dtype, *operands))


def _abstract(*operands: ShapedArray, kind: Pass, convolution: Convolution, out_dtype: np.dtype) -> list[ShapedArray]:
    shape, epilogue = convolution.result_shape(kind, operands[:2], out_dtype), convolution.epilogue
    results = [shaped_like(operands[0], shape, out_dtype)] * (1 + epilogue.keeps_sum)
    if epilogue.statistics:
        sum_dtype = wide(operands[0].dtype, out_dtype)
        results.append(shaped_like(operands[0], (*shape[: len(convolution.mapped)], 2, shape[-1]), sum_dtype))
    return results


def _bind_for_tangents(
    kind: Pass, convolution: Convolution, dtype: np.dtype, *operands: Any
) -> tuple[Outputs, Outputs]:
    """The outputs, and those values that their tangents depend on."""
    epilogue = convolution.epilogue
    keeping = replace(epilogue, keeps_sum=epilogue.keeps_sum or epilogue.activation in NEED_THEIR_SUM)
    outputs = bind(kind, replace(convolution, epilogue=keeping), dtype, *operands)
    return outputs._replace(kept=outputs.kept if epilogue.keeps_sum else None), needed_for_tangents(epilogue, outputs)


def _tangents(
    kind: Pass, convolution: Convolution, like: Any, operands: Sequence[Any], needed: Outputs, changes: Sequence[Any]
) -> Outputs:
    """`changes` are the tangents of the operands, or None. `like` has the type of the result."""
    pairs = [(changes[0], operands[1]), (operands[0], changes[1])]
    plain = partial(primitives.bind, kind, convolution.unfused, like.dtype)
    terms = [plain(*pair) for pair, change in zip(pairs, changes, strict=False) if change is not None]
    sums = sum(terms[1:], terms[0]) if terms else ad.zeros_like_aval(like)
    mapped = convolution.over_mapped(partial(tangents, convolution.epilogue), lambda bias: (0, 0, Addends(bias, 0)))
    # With the checkpoint, linearisation saves the outputs and not the masks and slopes that follow from them. That of
    # `jax_remat3` cannot be transposed.
    if not jax.config.jax_remat3:  # type: ignore[attr-defined]
        mapped = jax.checkpoint(mapped, prevent_cse=False)
    return mapped(needed, sums, convolution.addends(changes[2:]))


def _jvp(operands: Any, changes: Any, *, kind: Pass, convolution: Convolution, out_dtype: np.dtype) -> tuple[Any, Any]:
    outputs, needed = _bind_for_tangents(kind, convolution, out_dtype, *operands)
    changes = [None if isinstance(change, ad.Zero) else change for change in changes]
    derived = _tangents(kind, convolution, jax.typeof(outputs.result), operands, needed, changes)
    return jax.tree.leaves(outputs), jax.tree.leaves(derived)


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, kind: Pass, convolution: Convolution, out_dtype: np.dtype
) -> tuple[list[jax.Array], list[int]]:
    """The new axis joins the batch or the instances. Where that would copy the source, the epilogue is left to XLA."""
    epilogue, size = (
        convolution.epilogue,
        next(o.shape[a] for o, a in zip(operands, axes, strict=True) if a is not None),
    )
    is_shared = [False, True, *(role == "bias" for role in ("bias", "residual") if getattr(epilogue, role))]
    shares = not epilogue.statistics and all(axis is None for axis, w in zip(axes, is_shared, strict=True) if w)
    if axes[0] is None:
        outputs = jax.vmap(partial(compose, kind, convolution, out_dtype), tuple(axes))(*operands)
    else:
        moved = [
            each if shares and shared else batching.bdim_at_front(each, axis, size)
            for each, axis, shared in zip(operands, axes, is_shared, strict=True)
        ]
        mapped = (BATCH if shares else INSTANCES, *convolution.mapped)
        outputs = bind(kind, replace(convolution, mapped=mapped), out_dtype, *moved)
    return (leaves := jax.tree.leaves(outputs)), [0] * len(leaves)


FUSED.def_impl(_eager)
FUSED.def_abstract_eval(_abstract)
ad.primitive_jvps[FUSED] = _jvp
batching.primitive_batchers[FUSED] = _batch
register_lowering(FUSED, on_lax)
register_lowering(FUSED, on_cuda, "cuda")


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def bind_with_vjp(kind: Pass, convolution: Convolution, out_dtype: np.dtype, *operands: jax.Array) -> Outputs:
    """`bind` as a custom_vjp. Its rules bind the primitives, not this function, so they can be differentiated again."""
    return bind(kind, convolution, out_dtype, *operands)


def _vjp_forward(
    kind: Pass, convolution: Convolution, dtype: np.dtype, *operands: CustomVJPPrimal
) -> tuple[Outputs, Any]:
    """An operand of the pass is saved only if the other one needs a cotangent."""
    outputs, needed = _bind_for_tangents(kind, convolution, dtype, *(operand.value for operand in operands))
    saved = [own.value if other.perturbed else None for own, other in (operands[:2], operands[1::-1])]
    types = _Types(jax.typeof(operand.value) if operand.perturbed else None for operand in operands)
    return outputs, (saved, needed, types)


def _vjp_backward(
    kind: Pass, convolution: Convolution, _: np.dtype, residuals: Any, cotangents: Outputs
) -> tuple[Any, ...]:
    saved, needed, types = residuals
    filled = jax.tree.map(
        lambda each: ad.zeros_like_aval(each.aval) if isinstance(each, SymbolicZero) else each, cotangents
    )
    linear = partial(_tangents, kind, convolution, jax.typeof(filled.result), saved, needed)
    return tuple(jax.linear_transpose(linear, list(types))(filled)[0])


@jax.tree_util.register_static
class _Types(tuple[Any, ...]):
    """The types of the operands that need a cotangent, as a residual that holds no array."""


bind_with_vjp.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
