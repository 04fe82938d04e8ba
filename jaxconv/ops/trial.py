"""Runs one problem by itself, on a given plan or on lax, and checks its results against exact ones.

If each operand is an outer product of a factor for its batch and channels and one for each spatial axis, so is the
result, and its factors are small enough to work out on the host. With small integers in them every sum is exact.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.gpu import Gpu
from jaxconv.ops import fused
from jaxconv.ops.convolution import INSTANCES, Convolution, Options
from jaxconv.ops.epilogue import Outputs, finish
from jaxconv.plan import Plan, UnservedError
from jaxconv.problem import Axis, Pass, Problem

_SUBSCRIPTS = {"x": "ingc", "w": "icgf", "y": "ingf"}


def operand_shapes(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    epilogue, result = problem.epilogue, problem.shape(problem.kind.result)
    operands = [(problem.shape(tensor), problem.dtype) for tensor in problem.kind.operands]
    addends = [(result[-1:], epilogue.bias), (result, epilogue.residual)]
    return [jax.ShapeDtypeStruct((problem.instances, *shape), dtype) for shape, dtype in (*operands, *addends) if dtype]


def lowered(problem: Problem, plan: Plan | None, options: Options) -> Any:
    """A plan of None stands for lax."""

    def choose(problem: Problem, gpu: Gpu) -> Plan:
        if plan is None:
            raise UnservedError("lax is being tried")
        return plan

    convolution = _convolution(problem, Options(strict=plan is not None, target=options.target, choose=choose))
    return jax.jit(partial(fused.bind, problem.kind, convolution, jnp.dtype(problem.out_dtype))).lower(
        *operand_shapes(problem)
    )


def checker(problem: Problem) -> Callable[[Callable[..., Outputs]], bool]:
    """A function that tells whether a compiled program gives the right results for the problem."""
    random = np.random.default_rng(0)

    def drawn(*shape: int) -> np.ndarray:  # The magnitudes differ, so that a short sum is seldom zero.
        return random.choice([-2.0, -1.0, 1.0, 2.0], shape, p=[0.1, 0.4, 0.4, 0.1])

    sizes = dict(
        zip(
            "ingcf", (problem.instances, problem.batch, problem.groups, problem.channels, problem.features), strict=True
        )
    )
    first, second, result = (_SUBSCRIPTS[tensor] for tensor in (*problem.kind.operands, problem.kind.result))
    factors = [[drawn(*map(sizes.__getitem__, subscripts))] for subscripts in (first, second)]
    factors.append([np.einsum(f"{first},{second}->{result}", factors[0][0], factors[1][0], optimize=True)])
    for axis in problem.axes:
        pair = [drawn({"x": axis.size, "w": axis.taps, "y": axis.out}[tensor]) for tensor in problem.kind.operands]
        for collected, factor in zip(factors, (*pair, _pass_along(axis, problem.kind, *pair)), strict=True):
            collected.append(factor)
    operands, wanted = _case(problem, factors)
    return lambda program: bool(_agree(program(*operands), wanted))


def _convolution(problem: Problem, options: Options) -> Convolution:
    precision = (lax.Precision.HIGHEST,) * 2 if problem.exact else None
    return Convolution(problem.axes, problem.groups, precision, options, (INSTANCES,), problem.epilogue)


def _pass_along(axis: Axis, kind: Pass, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    outs, taps = np.indices((axis.out, axis.taps)).reshape(2, -1)
    places = outs * axis.stride + taps * axis.dilation - axis.low
    inside = (places >= 0) & (places < axis.size)
    meetings = {"x": (places[inside], axis.size), "w": (taps[inside], axis.taps), "y": (outs[inside], axis.out)}
    (at_first, _), (at_second, _), (at_result, length) = (meetings[tensor] for tensor in (*kind.operands, kind.result))
    return np.bincount(at_result, first[at_first] * second[at_second], length)


@partial(jax.jit, static_argnums=0)
def _case(problem: Problem, factors: Sequence[Sequence[jax.Array]]) -> tuple[list[jax.Array], Outputs]:
    def expanded(tensor: str, own: Sequence[jax.Array]) -> jax.Array:
        product = own[0].reshape(*own[0].shape[:2], -1).astype(problem.sum_dtype)
        for factor in own[1:]:
            product = lax.expand_dims(product, (-2,)) * lax.expand_dims(
                factor.astype(product.dtype), (*range(product.ndim - 1), -1)
            )
        return jnp.moveaxis(product, 1, -2) if tensor == "w" else product

    *pair, sums = map(expanded, (*problem.kind.operands, problem.kind.result), factors)
    shapes = operand_shapes(problem)
    further = [
        (jnp.arange(like.size, dtype="uint32") % 7).astype(like.dtype).reshape(like.shape) for like in shapes[2:]
    ]
    addends = _convolution(problem, Options()).addends(further)
    wanted = jax.vmap(partial(finish, problem.epilogue, problem.out_dtype))(sums, addends)
    return [*(each.astype(problem.dtype) for each in pair), *further], wanted


@jax.jit
def _agree(outputs: Outputs, wanted: Outputs) -> jax.Array:
    """Activations and cuDNN's transforms are not exact, so values may differ by a rounding of a typical one."""

    def agree(got: jax.Array, want: jax.Array) -> jax.Array:
        tolerance = max(float(jnp.finfo(want.dtype).eps), 2.0**-14)
        got, want = got.astype(jnp.float32), want.astype(jnp.float32)
        typical = jnp.mean(abs(want), where=jnp.isfinite(want))
        return jnp.isclose(got, want, tolerance, tolerance * typical, equal_nan=True).all()

    return jnp.stack(jax.tree.leaves(jax.tree.map(agree, outputs, wanted))).all()
