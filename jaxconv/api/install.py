"""Runs every lax convolution on our kernels, by replacing its lowering for CUDA."""

import threading
from contextlib import suppress
from typing import Any

import jax
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxconv.api import options
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.fusion.jaxprs.atoms import has_views
from jaxconv.fusion.jaxprs.scopes import options_in
from jaxconv.fusion.read.readings import Seen
from jaxconv.fusion.read.replacement import Replacement
from jaxconv.internals import cuda_lowering, is_transposed
from jaxconv.ops import lowering
from jaxconv.ops.call import Call
from jaxconv.ops.convolution import shaped_like
from jaxconv.ops.limits import TooLargeError
from jaxconv.ops.mesh import devices_of
from jaxconv.ops.widths import lowered
from jaxconv.plan import UnservedError
from jaxconv.runtime import device

_lock = threading.Lock()
_laxs_rule: list[Any] = []


def install() -> None:
    """From now on, every lax convolution that is lowered for CUDA runs on jaxconv's kernels.

    It serves code whose step you cannot wrap in `accelerate`, and fuses nothing. It follows `options`, and changes
    nothing on other platforms. The first call clears JAX's caches, so functions that have run compile again.
    """
    with _lock:
        if not _laxs_rule:
            _laxs_rule.append(cuda_lowering(lax.conv_general_dilated_p))
            # A cached lowering would see neither its operands' origins nor whether it is within one of our own.
            mlir.register_lowering(lax.conv_general_dilated_p, _lower, platform="cuda", cacheable=False)
            jax.clear_caches()


def is_installed() -> bool:
    return bool(_laxs_rule)


def _lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, **parameters: Any) -> Any:
    current, avals = options_in(ctx.name_stack, options.current()), list[Any](ctx.avals_in)
    call = Call.of(parameters, avals, ctx.avals_out[0])
    if lowering.is_under_way() or not current.enabled:
        return _laxs_rule[0](ctx, *operands, **parameters)
    try:
        if all(has_views(each.shape) for each in (*avals, call.out)):
            bases, views = zip(*map(_origin, operands, avals), strict=True)
            tensors = [Seen(view, _is_copy) for view in (*views, View.of(call.out.shape))]
            ours = Replacement.of(call, tensors, avals[0].dtype, call.out, current, is_transposed(ctx.name_stack))
            avals = [
                each if view.base_shape == each.shape else shaped_like(each, view.base_shape, each.dtype)
                for each, view in zip(avals, views, strict=True)
            ]
        else:
            bases, ours = operands, Replacement.as_written(call, avals[0], avals[1], current)
        if not current.strict:
            problem = ours.reading.problem(avals[0].dtype)
            ours.reading.convolution(current).among(devices_of(call.out), problem)
            current.plan(problem, device.target_gpu(current.target))
    except (UnservedError, TooLargeError):
        if current.strict:
            raise
        lowering.warn_if_symbolic(avals)
        return _laxs_rule[0](ctx, *operands, **parameters)
    return lowered(lambda *arrays: [ours(*arrays)], ctx.replace(avals_in=avals), bases)


def _origin(value: Any, aval: Any) -> tuple[ir.Value, View]:
    """The value as a view of an earlier one. On a mesh with explicit axes, that one's sharding would not be known."""
    operation = getattr(value.owner, "operation", None)
    name = getattr(operation, "name", "").removeprefix("stablehlo.")
    if operation and name in ("transpose", "reverse", "reshape") and not aval.sharding.mesh.explicit_axes:
        base, view = _origin(operation.operands[0], aval)
        with suppress(IrregularError):
            if name == "reshape":
                return base, view.reshape(value.type.shape)
            if name == "reverse":
                return base, view.flip([*operation.attributes["dimensions"]])
            return base, view.transpose([*operation.attributes["permutation"]])
    return value, View.of(value.type.shape)


def _is_copy(view: View) -> bool:
    return view.is_copy(range(len(view.base_shape)))
