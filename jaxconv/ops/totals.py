"""Adds a weight gradient to a running total, in the launch that adds its splits. It is for one GPU."""

from dataclasses import replace

import jax
import numpy as np

from jaxconv import planner
from jaxconv.builder import Builder
from jaxconv.epilogue import Varies
from jaxconv.ops.convolution import BATCH, INSTANCES, Convolution
from jaxconv.ops.custom_call import call_plan
from jaxconv.ops.folding import Folding
from jaxconv.plan import require
from jaxconv.problem import FLOATS, Pass
from jaxconv.runtime import device


def added_to(total: jax.Array, convolution: Convolution, out_dtype: np.dtype, *operands: jax.Array) -> jax.Array:
    """The result takes the total's memory. Raises UnservedError unless the pass's own plan has such a launch."""
    kind, options, (x, y, *further) = Pass.BACKWARD_WEIGHT, convolution.options, operands
    is_simple = options.enabled and not convolution.fills and {*convolution.mapped} <= {BATCH, INSTANCES}
    require(is_simple and total.dtype.name in FLOATS, "it is no plain weight gradient")
    convolution = convolution.among(1, convolution.problem(kind, (x, y), out_dtype))
    gpu, builder = device.target_gpu(options.target), Builder()
    plan = options.plan(Folding(kind, convolution, (x, y), out_dtype).problem, gpu)
    require(not plan.rewrites and convolution.division.cuts == 1, "its result is rearranged")
    builder.store(builder.sum + builder.operand(total.dtype.name, Varies.ALL), total.dtype.name)
    folding = Folding(kind, replace(convolution, epilogue=builder.build()), (x, y), out_dtype)
    require(total.dtype.itemsize <= np.dtype(folding.problem.sum_dtype).itemsize, "the total is wider than the sums")
    plan = planner.built(folding.problem, gpu, plan.family, plan.tiling)
    folded = folding.fold(x, y, total.reshape(folding.result_shape), *further)
    return folding.unfold(call_plan(folding.problem, plan, gpu, *folded, spent=(2,)))[0].reshape(total.shape)
