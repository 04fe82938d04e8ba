"""Reports how each convolution pass of a function would run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from tabulate import tabulate

from jaxconv.api.tracing import trace
from jaxconv.gpu import floor_us
from jaxconv.ops.fused import FUSED
from jaxconv.ops.primitives import PRIMITIVES
from jaxconv.plan import UnservedError
from jaxconv.runtime import device

_KINDS = {primitive: kind for kind, primitive in PRIMITIVES.items()}


@dataclass(frozen=True)
class Row:
    """One pass. If `family` is "lax", `reason` says why, and the fields between them are empty."""

    kind: str
    layer: str
    family: str
    tile: str = ""
    workspace_bytes: int | None = None
    floor_us: float | None = None
    reason: str = ""


class Explanation(tuple[Row, ...]):
    """The rows in program order. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no convolutions"
        cells = [(r.kind, r.layer, r.family, r.reason or r.tile, r.workspace_bytes, r.floor_us) for r in self]
        headers = ("pass", "layer", "family", "tile, or why lax", "workspace bytes", "H100 floor us")
        return tabulate(cells, headers, floatfmt=".1f", intfmt=",")


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the convolution passes of `fn(*args, **kwargs)`, and how each would run on CUDA.

    It only traces `fn`, and needs no GPU. Arrays may be given as `jax.ShapeDtypeStruct`; leaves that are not arrays are
    passed as they are. A pass in a loop has one row, and one whose result is unused has none.
    """
    jaxpr = trace(
        fn, args, kwargs
    ).lojax.jaxpr.jaxpr  # With `jax_remat3` and the like, only this form shows all bodies.
    return Explanation(_rows(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def _rows(jaxpr: Jaxpr) -> Iterator[Row]:
    for equation in jaxpr.eqns:
        if equation.primitive is FUSED or equation.primitive in _KINDS:
            yield _row(equation)
        elif equation.primitive is lax.conv_general_dilated_p:
            layer = " * ".join(variable.aval.str_short(short_dtypes=True) for variable in equation.invars)
            yield Row(
                "forward",
                layer,
                "lax",
                reason="the function calls lax here: outside accelerate, or in a custom derivative's rule",
            )
        for inner in jaxprs_in_params(equation.params):
            yield from _rows(inner)


def _row(equation: JaxprEqn) -> Row:
    kind, convolution = _KINDS.get(equation.primitive) or equation.params["kind"], equation.params["convolution"]
    problem = convolution.problem(
        kind, [variable.aval for variable in equation.invars[:2]], equation.params["out_dtype"]
    )
    if 0 in (problem.instances, problem.batch, problem.channels, problem.features):
        return Row(kind.value, problem.summary, "lax", reason="a mapped axis is empty, so nothing is computed")
    try:
        plan = convolution.options.plan(problem, device.target_gpu(convolution.options.target))
    except UnservedError as reason:
        return Row(kind.value, problem.summary, "lax", reason=str(reason))
    workspace_bytes = problem.instances * plan.workspace_bytes
    return Row(kind.value, problem.summary, plan.family, plan.tile, workspace_bytes, floor_us(problem))
