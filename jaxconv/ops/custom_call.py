"""Runs a problem on our kernels, as one custom call."""

import jax
import jax.numpy as jnp

from jaxconv.gpu import Gpu
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.folding import swap_filter
from jaxconv.ops.integers import run_integers
from jaxconv.ops.lax_passes import run_lax
from jaxconv.plan import Plan, UnservedError
from jaxconv.problem import Problem
from jaxconv.runtime import attribute, compiler, device, handlers


def run_cuda(problem: Problem, first: jax.Array, second: jax.Array, *, convolution: Convolution) -> jax.Array:
    options = convolution.options
    gpu = device.target_gpu(options.target)
    try:
        plan = options.plan(problem, gpu)
    except UnservedError as reason:
        if options.strict:
            raise NotImplementedError(
                f"jaxconv has no kernel for this {problem.kind} pass: {reason}. Without strict=True it runs on lax."
            ) from None
        if jnp.issubdtype(problem.dtype, jnp.integer):
            return run_integers(problem, first, second)
        return run_lax(problem, first, second, precision=convolution.precision)
    return call_plan(problem, plan, gpu, first, second)


def call_plan(problem: Problem, plan: Plan, gpu: Gpu, first: jax.Array, second: jax.Array) -> jax.Array:
    handlers.register()
    if gpu == device.present_gpu():
        # Lowering is serial, so it only starts the compilations. The handler's instantiate stage waits for them.
        for launch in plan.launches:
            compiler.submit(launch.source, gpu.architecture)
    if plan.swapped_shape:
        second = swap_filter(second.reshape(problem.instances, *plan.swapped_shape), problem.groups)
    results = (
        jax.ShapeDtypeStruct((problem.instances, *problem.shape(problem.kind.result)), problem.out_dtype),
        jax.ShapeDtypeStruct((problem.instances, plan.workspace_bytes), jnp.uint8),
    )
    call = jax.ffi.ffi_call(handlers.target_name(problem.kind), results)
    return call(first, second, plan=attribute.encode(plan.launches, gpu.capability))[0]
