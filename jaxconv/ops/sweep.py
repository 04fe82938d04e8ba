"""A primitive that runs a record on an array [*instances, batch, *sizes, channels], in the place of a pass's sums.

Its further operands are the record's, and it has a result for each sink. All have the axes of the instances. It stands
only inside a group, whose derivatives are those of the equations that it replaced.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import gcd, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxconv.epilogue import Action, Epilogue, Sink
from jaxconv.internals import partitioned_devices
from jaxconv.ops.convolution import Options, Shaped, shaped_like
from jaxconv.ops.custom_call import call_sweep
from jaxconv.ops.division import Division
from jaxconv.ops.epilogue import evaluate, evaluate_by_example
from jaxconv.ops.shards import joined, pieces_of, place_in
from jaxconv.ops.widths import keeps_widths, lowered, wide
from jaxconv.plan import UnservedError
from jaxconv.problem import Axis
from jaxconv.rewrites.route import for_instances
from jaxconv.runtime import device
from jaxconv.sweep import Sweep

SWEEP = Primitive("jaxconv_sweep")
SWEEP.multiple_results = True


@dataclass(frozen=True)
class Sweeping:
    """The primitive's parameter. `instances` counts axes. A result may take the memory of the `spent` operands."""

    epilogue: Epilogue
    instances: int
    options: Options
    division: Division = field(default_factory=Division)
    spent: tuple[int, ...] = ()

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        return SWEEP.bind(*operands, sweeping=self)

    def sweep(self, x: Shaped) -> Sweep:
        return Sweep(prod(x.shape[: self.instances]), x.shape[self.instances :], x.dtype.name, self.epilogue)

    def divided(self, sweep: Sweep, devices: int) -> Division:
        """Raises UnservedError if XLA would divide the work better."""
        axes = [Axis(size, 1) for size in sweep.result_shape[1:-1]]
        return self.division.among(devices, sweep.instances * sweep.batch, axes, strict=self.options.strict)

    def on_xla(self, x: jax.Array, *operands: jax.Array, run: Any = evaluate) -> list[jax.Array]:
        if self.epilogue.sums_channels:  # The record keeps its roundings, so XLA must not drop those of the arrays.
            x, *others = map(lax.optimization_barrier, (x, *operands))
            operands = tuple(others)
        return for_instances(partial(run, self.epilogue), self.instances)(x.astype(wide(x.dtype)), operands)

    def on_cuda(self, devices: int, x: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        """XLA divides a call only along its leading axes, so each axis that may be sharded is cut into instances."""
        sweep = self.sweep(x)
        try:
            division, ndim = self.divided(sweep, devices), len(sweep.result_shape)
            slabs = dict(enumerate(division.pixels, 1 - ndim))
            is_bound = self.epilogue.has_maps or (division.groups > 1 and self.epilogue.sums_channels)
            if (is_bound and division.cuts > 1) or any(x.shape[place] % count for place, count in slabs.items()):
                return self.on_xla(x, *operands, run=evaluate_by_example)
            shards = gcd(sweep.batch, division.batch_shards(devices)) if isinstance(sweep.batch, int) else 1
            counts = {-ndim: shards, **slabs, -1: 1 if sweep.channels % division.groups else division.groups}
            return self._in_pieces([each for each in counts.items() if each[1] > 1], devices, x, *operands)
        except UnservedError as reason:
            if self.options.strict:
                raise NotImplementedError(
                    f"jaxconv has no kernel for this sweep: {reason}. Without strict=True XLA runs it."
                ) from None
            return self.on_xla(x, *operands)

    def _in_pieces(self, cuts: Sequence[tuple[int, int]], devices: int, *arrays: jax.Array) -> list[jax.Array]:
        """Each cut is the place of an axis, counted from the end, and the number of its pieces."""
        sweep, gpu = self.sweep(arrays[0]), device.target_gpu(self.options.target)
        if not cuts:
            is_shared = devices > 1 and isinstance(sweep.instances, int)
            local = replace(sweep, instances=max(1, sweep.instances // devices)) if is_shared else sweep
            return call_sweep(sweep, self.options.plan_sweep(local, gpu), gpu, *arrays, spent=self.spent)
        ((place, count), *rest), ndim = cuts, len(sweep.result_shape)
        places = [place, *(place_in(each, place, ndim) for each in self.epilogue.operands)]
        pieces = map(partial(pieces_of, count), places, arrays)
        results = replace(self, instances=self.instances + 1)._in_pieces(rest, devices, *pieces)

        def whole(sink: Sink, own: jax.Array) -> jax.Array:
            if place == -ndim and sink.action is not Action.STORE and sink.per_example:
                return lax.collapse(jnp.moveaxis(own, 0, self.instances), self.instances, self.instances + 2)
            return joined(place, sink, own)

        return [*map(whole, self.epilogue.sinks, results)]


def _abstract(x: ShapedArray, *_: ShapedArray, sweeping: Sweeping) -> list[ShapedArray]:
    leading, shape = x.shape[: sweeping.instances], x.shape[sweeping.instances :]
    types = ((sink.shape(shape), jnp.dtype(sink.dtype or wide(x.dtype))) for sink in sweeping.epilogue.sinks)
    return [shaped_like(x, (*leading, *own), dtype) for own, dtype in types]


@keeps_widths
def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, sweeping: Sweeping) -> tuple[Any, Any]:
    """The new axis joins the instances. Where that would copy the array, XLA runs the record."""
    if axes[0] is None:
        results = jax.vmap(sweeping.on_xla, tuple(axes))(*operands)
    else:
        count = operands[0].shape[axes[0]]
        moved = [batching.bdim_at_front(each, axis, count) for each, axis in zip(operands, axes, strict=True)]
        results = replace(sweeping, instances=sweeping.instances + 1).bind(*moved)
    return results, [0] * len(results)


@keeps_widths
def _eager(*operands: jax.Array, sweeping: Sweeping) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _bind_jitted(sweeping, *operands)


_bind_jitted = jax.jit(Sweeping.bind, static_argnums=0)


def lower(ctx: mlir.LoweringRuleContext, *values: Any, sweeping: Sweeping, on_cuda: bool) -> Any:
    types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    is_ours = on_cuda and sweeping.options.enabled and not any(0 in each.shape for each in types)
    devices = partitioned_devices(ctx.module_context.axis_context)
    run = partial(sweeping.on_cuda, devices) if is_ours else sweeping.on_xla
    return lowered(run, ctx, values)


SWEEP.def_impl(_eager)
SWEEP.def_abstract_eval(_abstract)
batching.primitive_batchers[SWEEP] = _batch
mlir.register_lowering(SWEEP, partial(lower, on_cuda=False))
mlir.register_lowering(SWEEP, partial(lower, on_cuda=True), platform="cuda")
