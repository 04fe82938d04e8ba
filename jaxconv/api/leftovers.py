"""Warns, in strict mode, of the convolutions that `accelerate` leaves on lax."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from jaxconv.api.tracing import source_line
from jaxconv.fusion.jaxprs.bodies import Walk, primitives_in

_CONVOLUTION = lax.conv_general_dilated_p.name


@dataclass(frozen=True)
class Warner(Walk):
    """A custom derivative's rule matters only if JAX comes to use it, so the rule itself gives the warning."""

    wanted = frozenset([_CONVOLUTION, "custom_jvp_call", "custom_vjp_call", "call_exported"])

    def rewritten(self, jaxpr: Any) -> Any:
        return jaxpr.replace(eqns=[_watched(self.with_bodies(each)) for each in jaxpr.eqns])


def _watched(equation: JaxprEqn) -> JaxprEqn:
    name, parameters = equation.primitive.name, equation.params
    if name == "pallas_call" and _CONVOLUTION in primitives_in(parameters):
        _warn(equation, "a Pallas kernel", "")
    if name == "call_exported" and "stablehlo.convolution" in parameters["exported"].mlir_module():
        _warn(equation, "an exported program", " Use accelerate before exporting.")
    if name not in ("custom_jvp_call", "custom_vjp_call"):
        return equation
    rules = {
        key: linear_util.wrap_init(partial(run, equation, rule.call_wrapped), debug_info=rule.debug_info)
        for key, run in (("jvp_jaxpr_fun", _tracing), ("fwd_jaxpr_thunk", _tracing), ("bwd", _running))
        if isinstance(rule := parameters.get(key), linear_util.WrappedFun)
    }
    return equation.replace(params=parameters | rules)


def _tracing(equation: JaxprEqn, rule: Callable[..., Any], *args: Any) -> Any:
    """For a rule that gives a jaxpr, and more."""
    traced = rule(*args)
    if _CONVOLUTION in primitives_in(traced[0]):
        place = f"the custom derivative of {equation.params['call_jaxpr'].jaxpr.debug_info.func_src_info}"
        _warn(equation, place, " Put the differentiation inside accelerate.")
    return traced


def _running(equation: JaxprEqn, rule: Callable[..., Any], *args: Any) -> Any:
    """For a rule that gives arrays. Outside jit it may need their values, and so cannot be traced."""
    with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        _tracing(equation, lambda: [jax.make_jaxpr(lambda: [rule(*args)][:0])()])
    return rule(*args)


def _warn(equation: JaxprEqn, place: str, advice: str) -> None:
    called = f", called at {line}" if (line := source_line(equation)) else ""
    warnings.warn(f"jaxconv: accelerate leaves a convolution on lax, in {place}{called}.{advice}", stacklevel=1)
