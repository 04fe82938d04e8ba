"""Reports how each convolution pass of a function would run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr
from tabulate import tabulate

from jaxconv.api import options
from jaxconv.api.install import is_installed
from jaxconv.api.tracing import source_line, trace
from jaxconv.fusion.bodies import bodies
from jaxconv.fusion.fuser import Fuser
from jaxconv.gpu import Gpu, floor_us
from jaxconv.ops.fused import FUSED
from jaxconv.ops.primitives import PRIMITIVES
from jaxconv.plan import Plan, UnservedError
from jaxconv.problem import Problem
from jaxconv.runtime import device

_KINDS = {primitive: kind for kind, primitive in PRIMITIVES.items()}


@dataclass(frozen=True)
class Row:
    """One pass. If `family` is "lax", `reason` says why, and the fields between them are empty.

    `source` has the line of your code that made the pass, and the names of the modules around it.
    """

    kind: str
    layer: str
    family: str
    tile: str = ""
    workspace_bytes: int | None = None
    floor_us: float | None = None
    reason: str = ""
    source: str = field(default="", compare=False)


class Explanation(tuple[Row, ...]):
    """The rows in program order. It prints as a table, with totals."""

    def __repr__(self) -> str:
        if not self:
            return "no convolutions"
        cells = [(r.kind, r.layer, r.family, r.reason or r.tile, r.workspace_bytes, r.floor_us, r.source) for r in self]
        headers = ("pass", "layer", "family", "tile, or why lax", "workspace bytes", "H100 floor us", "source")
        on_lax, floor = sum(row.family == "lax" for row in self), sum(row.floor_us or 0 for row in self)
        workspace = max(row.workspace_bytes or 0 for row in self)
        return (
            f"{tabulate(cells, headers, floatfmt='.1f', intfmt=',')}\n"
            f"Total: {len(self)} pass{'es' * (len(self) > 1)}, {len(self) - on_lax} on jaxconv and {on_lax} on lax. "
            f"jaxconv's have an H100 floor of {floor:,.1f} us, and the largest workspace is {workspace:,} bytes."
        )


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the convolution passes of `fn(*args, **kwargs)`, and how each would run on CUDA.

    It only traces `fn`, and needs no GPU. Arrays may be given as `jax.ShapeDtypeStruct`; leaves that are not arrays are
    passed as they are. A pass in a loop has one row, and one whose result is unused has none.
    """
    with options.changed(target=device.target_gpu(options.current().target).architecture):
        # With `jax_remat3` and the like, only this form shows all bodies.
        jaxpr, own = trace(fn, args, kwargs).lojax.jaxpr.jaxpr, options.current()
        # What is still on lax is read too, so that a gradient has its right name.
        jaxpr = Fuser(own if is_installed() else replace(own, tuning=None, choose=_left_on_lax))(jaxpr)
    return Explanation(_rows(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def _left_on_lax(problem: Problem, gpu: Gpu) -> Plan:
    raise UnservedError("the function calls lax here: outside accelerate, or in a custom derivative's rule")


def _rows(jaxpr: Any, outer: tuple[str, ...] = ()) -> Iterator[Row]:
    for equation in jaxpr.eqns:
        stack = equation.source_info.name_stack.stack
        names = (*outer, *(each.name for each in stack if type(each).__name__ == "Scope"))
        if equation.primitive is FUSED or equation.primitive in _KINDS:
            yield replace(_row(equation), source=f"{source_line(equation)} {'/'.join(names)}".strip())
        for inner in bodies(equation.params):
            yield from _rows(inner, names)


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
