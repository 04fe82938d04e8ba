"""Fuses a layer by itself, where `accelerate` has not opened it."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from jax.extend.core import JaxprEqn
from jax.interpreters import mlir
from jax.interpreters.partial_eval import dce_jaxpr

from jaxconv.costs import Decision
from jaxconv.fusion.fuser import Fuser
from jaxconv.fusion.jaxprs.bodies import Walk
from jaxconv.fusion.jaxprs.equations import Equations
from jaxconv.fusion.jaxprs.splicing import in_shard_map, inlined
from jaxconv.fusion.layers.primitive import LAYER, Layer
from jaxconv.ops.convolution import Options
from jaxconv.ops.primitives import KINDS
from jaxconv.ops.widths import lowered
from jaxconv.runtime import device


@lru_cache(maxsize=256)
def _fused(body: Any, given: Options) -> Any:
    """The user asked for this fusion, so neither its price nor the option `fuse` decides."""
    target, always = device.target_gpu(given.target).architecture, given.always | {Decision.EPILOGUE}
    options = replace(given, target=target, fuse=True, always=always)

    def asking(equation: JaxprEqn) -> JaxprEqn:
        convolution = replace(equation.params["convolution"], options=options)
        return equation.replace(params=equation.params | {"convolution": convolution})

    equations = [asking(each) if each.primitive in KINDS else each for each in body.eqns]
    fused = Fuser(options, fuses=True)(body.jaxpr.replace(eqns=equations))
    return body.replace(jaxpr=dce_jaxpr(fused, True, instantiate=True)[0])


def _run_fused(layer: Layer, *operands: Any) -> Any:
    return replace(layer, body=_fused(layer.body, layer.options)).run(*operands)


def lower(ctx: mlir.LoweringRuleContext, *values: Any, layer: Layer, jaxpr: Any, on_cuda: bool) -> Any:
    run = _run_fused if on_cuda and layer.options.enabled else Layer.run
    return lowered(partial(run, layer), ctx, values)


@dataclass(frozen=True)
class AsLowered(Walk):
    """Puts in the place of each layer what it becomes on CUDA, for `explain`."""

    wanted = frozenset([LAYER.name])

    def rewritten(self, jaxpr: Any) -> Any:
        written = Equations(inlines=False, merges=False)
        for each in jaxpr.eqns:
            if each.primitive is LAYER:
                results = inlined(written, each, _run_fused, each.params["layer"], written.read(each.invars))
                written.replace(each.outvars, results)
            else:
                rewrite = partial(self.with_bodies, each)
                written.add(in_shard_map(each, rewrite) if each.primitive.name == "shard_map" else rewrite())
        return jaxpr.replace(eqns=written.list, outvars=written.read(jaxpr.outvars))


mlir.register_lowering(LAYER, partial(lower, on_cuda=False))
mlir.register_lowering(LAYER, partial(lower, on_cuda=True), platform="cuda")
