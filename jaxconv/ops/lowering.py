"""What a pass becomes on each platform: our kernels on CUDA, if they serve it, and lax elsewhere."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxconv import planner
from jaxconv.gpu import Gpu
from jaxconv.internals import partitioned_devices
from jaxconv.ops import borders
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.custom_call import call_plan
from jaxconv.ops.folding import Folding
from jaxconv.ops.integers import run_integers
from jaxconv.ops.lax_passes import run_lax
from jaxconv.ops.shards import in_shards
from jaxconv.ops.widths import lowered
from jaxconv.plan import UnservedError, require
from jaxconv.problem import FP8, Pass
from jaxconv.runtime import device

Runner = Callable[..., list[jax.Array]]

_SYMBOLIC = (
    "jaxconv: a convolution with a symbolic size runs on lax, because each kernel is compiled for one shape. "
    "accelerate runs a symbolic batch in chunks, but only for a whole model's inference on one GPU, "
    "and only if nothing between its convolutions mixes the examples. "
    "To keep the gain, export one program for each of a few sizes, and pad the inputs to those."
)
_UNFUSED = (
    "jaxconv: accelerate fused nothing, because it traced this program on a machine with no GPU. "
    'Name the GPU that will run it, as in jaxconv.accelerate(fn, target="sm_90a").'
)
_under_way = ContextVar("under_way", default=False)


def is_under_way() -> bool:
    """Whether one of our passes is being lowered. A lax convolution is then one that we chose to leave to lax."""
    return _under_way.get()


def kernels_result(dtype: np.dtype) -> np.dtype:
    """No kernel stores fp8, so XLA rounds to that."""
    return jnp.dtype(jnp.float32) if dtype.name in FP8 else dtype


def on_lax(kind: Pass, convolution: Convolution, out_dtype: np.dtype, devices: int, *operands: Any) -> list[jax.Array]:
    if convolution.is_compound:
        return _apart(on_lax, kind, convolution, out_dtype, devices, operands)
    if convolution.fills:
        return _with_fills(on_lax, None, kind, convolution, out_dtype, devices, operands)
    return _on_xla(partial(run_lax, precision=convolution.precision), kind, convolution, out_dtype, *operands)


def on_cuda(kind: Pass, convolution: Convolution, out_dtype: np.dtype, devices: int, *operands: Any) -> list[jax.Array]:
    if not convolution.options.enabled:
        return on_lax(kind, convolution, out_dtype, devices, *operands)
    if convolution.options.lacks_gpu and convolution.options.fuse and not convolution.options.gpu:
        warnings.warn(_UNFUSED, stacklevel=1)
    if (own := kernels_result(out_dtype)) != out_dtype:
        (sums,) = on_cuda(kind, convolution, own, devices, *operands)
        return [sums.astype(out_dtype)]
    gpu = device.target_gpu(convolution.options.target)
    problem = convolution.problem(kind, operands[:2], out_dtype)
    try:
        divided = convolution.among(devices, problem)
        if convolution.fills:
            for_strips = None if divided.division.has_slabs else gpu
            return _with_fills(on_cuda, for_strips, kind, convolution, out_dtype, devices, operands)
        run: Runner = partial(_on_kernels, gpu, devices, kind)
        if divided.division.cuts > 1:
            require(not convolution.is_compound, "a compound call is not divided")
            if convolution.pieces:
                return on_cuda(
                    kind, convolution.on_prepared, out_dtype, devices, *convolution.prepared(kind, *operands)
                )
            planner.check_served(problem, gpu)
            run = in_shards(run, divided.unmapped_problem(kind, operands[:2], out_dtype), divided)
        return run(divided, out_dtype, *operands)
    except UnservedError as reason:
        if convolution.is_compound:
            return _apart(on_cuda, kind, convolution, out_dtype, devices, operands)
        if convolution.options.strict:
            raise NotImplementedError(
                f"jaxconv has no kernel for this {kind} pass: {reason}. Without strict=True it runs on lax."
            ) from None
        warn_if_symbolic(operands)
        if jnp.issubdtype(problem.dtype, jnp.integer):
            return on_integers(kind, convolution, out_dtype, devices, *operands)
        return on_lax(kind, convolution, out_dtype, devices, *operands)


def warn_if_symbolic(operands: Any) -> None:
    if any(jax.export.is_symbolic_dim(size) for each in operands for size in each.shape):
        warnings.warn(_SYMBOLIC, stacklevel=1)


def _on_kernels(
    gpu: Gpu, devices: int, kind: Pass, convolution: Convolution, out_dtype: np.dtype, *operands: jax.Array
) -> list[jax.Array]:
    folding = Folding(kind, convolution, operands[:2], out_dtype, devices)
    plan = convolution.options.plan(folding.local_problem, gpu)
    return folding.unfold(call_plan(folding.problem, plan, gpu, *folding.fold(*operands), spent=convolution.spent))


def on_integers(
    kind: Pass, convolution: Convolution, out_dtype: np.dtype, devices: int, *operands: Any
) -> list[jax.Array]:
    if convolution.epilogue:
        (sums,) = on_integers(kind, *convolution.unfinished(out_dtype, operands[0].dtype), devices, *operands[:2])
        return convolution.finished(sums, operands[2:], out_dtype)
    return _on_xla(lambda *given: [run_integers(*given)], kind, convolution, out_dtype, *operands)


def _apart(
    runner: Runner, kind: Pass, convolution: Convolution, dtype: np.dtype, devices: int, operands: Any
) -> list[jax.Array]:
    return convolution.apart(lambda *own: runner(*own[:3], devices, *own[3:]), kind, dtype, *operands)


def _with_fills(
    runner: Runner, gpu: Gpu | None, kind: Pass, convolution: Convolution, dtype: np.dtype, devices: int, operands: Any
) -> list[jax.Array]:
    def run(unfilled: Convolution, out_dtype: np.dtype, *given: jax.Array) -> list[jax.Array]:
        return runner(kind, unfilled, out_dtype, devices, *given)

    problem = convolution.problem(kind, operands[:2], dtype)
    way = borders.by_strips if gpu and borders.takes_strips(problem, convolution, gpu) else borders.on_copy
    return way(run, problem, convolution, dtype, *operands)


def _on_xla(run: Runner, kind: Pass, convolution: Convolution, dtype: np.dtype, *operands: Any) -> list[jax.Array]:
    """XLA partitions its own operations, so they take one axis of instances and a whole batch."""
    folding = Folding(kind, convolution, operands[:2], dtype)
    problem, leading = folding.problem, folding.leading
    flat = [each.reshape(problem.instances, *each.shape[len(leading) :]) for each in folding.fold(*operands)]
    return folding.unfold([each.reshape(*leading, *each.shape[1:]) for each in run(problem, *flat)])


def register_lowering(primitive: Primitive, runner: Runner, platform: str | None = None, **fixed: Any) -> None:
    """`fixed` gives the `kind` of a primitive that has no such parameter."""

    def rule(
        ctx: mlir.LoweringRuleContext, *values: Any, kind: Pass, convolution: Convolution, out_dtype: np.dtype, **_: Any
    ) -> Any:
        def lower(*operands: jax.Array) -> list[jax.Array]:
            shapes: list[Any] = [*ctx.avals_in, *ctx.avals_out]
            if any(0 in each.shape for each in shapes):
                return [jnp.zeros(each.shape, each.dtype) for each in shapes[len(values) :]]
            return runner(kind, convolution, out_dtype, partitioned_devices(ctx.module_context.axis_context), *operands)

        token = _under_way.set(True)
        try:
            return lowered(lower, ctx, values, out_dtype)
        finally:
            _under_way.reset(token)

    mlir.register_lowering(primitive, partial(rule, **fixed), platform=platform)
