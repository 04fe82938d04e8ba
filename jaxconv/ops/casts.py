"""A primitive that casts several float32 arrays to 16 bits. XLA would launch a kernel for each.

It stands only inside a group, whose derivatives and `vmap` are those of the casts.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxconv.gpu import OLDEST_CAPABILITY
from jaxconv.internals import partitioned_devices
from jaxconv.kernels.casts.launch import casts_launch
from jaxconv.ops.convolution import Options
from jaxconv.ops.custom_call import call_launches
from jaxconv.plan import Contents
from jaxconv.problem import MAX_EXTENT, Pass
from jaxconv.runtime import device, handlers

CASTS = Primitive("jaxconv_casts")
CASTS.multiple_results = True


def one_by_one(*arrays: jax.Array, dtypes: Sequence[np.dtype], options: Options) -> list[jax.Array]:
    return [each.astype(dtype) for each, dtype in zip(arrays, dtypes, strict=True)]


def is_served(options: Options) -> bool:
    """Whether calls of ours can run at all."""
    return handlers.HAS_EXTENSION and device.target_gpu(options.target).capability >= OLDEST_CAPABILITY


def together(*arrays: jax.Array, dtypes: Sequence[np.dtype], options: Options) -> list[jax.Array]:
    fits = all(isinstance(each.size, int) and 0 < each.size <= MAX_EXTENT for each in arrays)  # After a vmap.
    if not (fits and is_served(options)):
        return one_by_one(*arrays, dtypes=dtypes, options=options)
    pairs = [*zip(arrays, dtypes, strict=True)]
    launch = casts_launch([(each.size, dtype.name) for each, dtype in pairs])
    results = [(each.shape, dtype.name) for each, dtype in pairs]
    expected = [Contents("float32", each.size) for each in arrays]
    return call_launches([launch], Pass.FORWARD, device.target_gpu(options.target), expected, arrays, results)


def on_cuda(ctx: mlir.LoweringRuleContext, *values: Any, **parameters: Any) -> Any:
    """On several devices the arrays may be sharded in any way, which only XLA's own casts follow."""
    is_ours = partitioned_devices(ctx.module_context.axis_context) == 1
    return mlir.lower_fun(partial(together if is_ours else one_by_one, **parameters))(ctx, *values)


def _abstract(*operands: ShapedArray, dtypes: Sequence[np.dtype], options: Options) -> list[ShapedArray]:
    return [each.update(dtype=dtype, weak_type=False) for each, dtype in zip(operands, dtypes, strict=True)]


CASTS.def_impl(one_by_one)
CASTS.def_abstract_eval(_abstract)
mlir.register_lowering(CASTS, mlir.lower_fun(one_by_one))
mlir.register_lowering(CASTS, on_cuda, platform="cuda")
