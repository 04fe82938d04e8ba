"""Folds vmapped axes into a problem's own axes and back, so that any nesting of vmaps is one custom call."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.ops.convolution import BATCH, CHANNELS, FEATURES, INSTANCES, Convolution
from jaxconv.problem import Pass, Problem


def run_folded(
    run: Callable[[Problem, jax.Array, jax.Array], jax.Array],
    kind: Pass,
    operands: Sequence[jax.Array],
    convolution: Convolution,
    out_dtype: np.dtype,
) -> jax.Array:
    """Calls `run` with the folded problem and its operands, in the shapes and type that the problem states."""
    shape = convolution.result_shape(kind, operands, out_dtype)
    if any(0 in sizes for sizes in (shape, *(operand.shape for operand in operands))):
        return jnp.zeros(shape, out_dtype)

    problem = convolution.problem(kind, operands, out_dtype)
    folded = []
    for tensor, operand in zip(kind.operands, operands, strict=True):
        split, order = _arrangement(convolution, tensor, operand.shape)
        moved = operand.astype(problem.dtype).reshape(split).transpose(order)
        folded.append(moved.reshape(problem.instances, *problem.shape(tensor)))

    split, order = _arrangement(convolution, kind.result, shape)
    result = run(problem, *folded).reshape([split[axis] for axis in order])
    return result.transpose(np.argsort(order)).reshape(shape)


def _arrangement(convolution: Convolution, tensor: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], list[int]]:
    """The shape with groups split from channels, and the order that puts each mapped axis ahead of the one it joins."""
    split = (*shape[:-1], convolution.groups, shape[-1] // convolution.groups)
    roles = [convolution.mapped[index] for index in convolution.carried(tensor)]

    def mapped(role: str) -> list[int]:
        return [axis for axis, carriers in enumerate(roles) if carriers == role]

    own = list(range(len(roles), len(split)))
    if tensor == "w":
        *taps, channels, groups, features = own
        return split, [*mapped(INSTANCES), *taps, *mapped(CHANNELS), channels, groups, *mapped(FEATURES), features]
    inner = mapped(CHANNELS if tensor == "x" else FEATURES)
    return split, [*mapped(INSTANCES), *mapped(BATCH), *own[:-1], *inner, own[-1]]


def swap_filter(w: jax.Array, groups: int) -> jax.Array:
    """Turns [..., channels, groups * features] into [..., features, groups * channels]."""
    *outer, channels, all_features = w.shape
    swapped = w.reshape(*outer, channels, groups, all_features // groups).swapaxes(-1, -3)
    return swapped.reshape(*outer, all_features // groups, groups * channels)
