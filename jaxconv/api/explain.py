"""Reports how each convolution pass of a function would run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr
from tabulate import tabulate

from jaxconv.api import options
from jaxconv.api.install import is_installed
from jaxconv.api.remainder import Left, left_to_xla, table_of
from jaxconv.api.tracing import source_line, trace
from jaxconv.fusion.fuser import Fuser
from jaxconv.fusion.jaxprs.bodies import bodies
from jaxconv.fusion.jaxprs.scopes import Scope
from jaxconv.gpu import Gpu, floor_us
from jaxconv.ops import borders
from jaxconv.ops.fused import FUSED
from jaxconv.ops.group import GROUP
from jaxconv.ops.mesh import devices_of
from jaxconv.ops.primitives import KINDS
from jaxconv.plan import Plan, UnservedError
from jaxconv.problem import ITEMSIZE, Problem
from jaxconv.runtime import device

_SWEEP = "sweep"


@dataclass(frozen=True)
class Row:
    """One pass. If `family` is "lax", `reason` says why, and the fields between them are empty.

    `source` has the line of your code that made the pass, and the names of the modules around it. `layer` ends with
    what the pass's epilogue does. A kernel of its own for that would write and read `saved_bytes` more.
    """

    kind: str
    layer: str
    family: str
    tile: str = ""
    workspace_bytes: int | None = None
    floor_us: float | None = None
    reason: str = ""
    source: str = field(default="", compare=False)
    saved_bytes: int = 0


class Explanation(tuple[Row, ...]):
    """The rows in program order. It prints as a table, with totals.

    `sweeps` has a row for each kernel of ours that has no convolution, and `left` the large operations that XLA runs.
    """

    sweeps: tuple[Row, ...] = ()
    left: tuple[Left, ...] = ()

    def __repr__(self) -> str:
        if not self:
            return "no convolutions"
        columns = {
            "pass": [row.kind for row in self],
            "layer": [row.layer for row in self],
            "family": [row.family for row in self],
            "tile, or why lax": [row.reason or row.tile for row in self],
            "workspace bytes": [row.workspace_bytes for row in self],
            "H100 floor us": [row.floor_us for row in self],
            **({"saved bytes": saved} if any(saved := [row.saved_bytes for row in self]) else {}),
            "source": [row.source for row in self],
        }
        on_lax, floor = sum(row.family == "lax" for row in self), sum(row.floor_us or 0 for row in self)
        workspace = max(row.workspace_bytes or 0 for row in self)
        return (
            f"{tabulate(columns, 'keys', floatfmt='.1f', intfmt=',')}\n"
            f"Total: {len(self)} pass{'es' * (len(self) > 1)}, {len(self) - on_lax} on jaxconv and {on_lax} on lax. "
            f"jaxconv's have an H100 floor of {floor:,.1f} us, and the largest workspace is {workspace:,} bytes."
            + f" Epilogues save {sum(saved):,} bytes." * any(saved)
            + f"\n\n{_table_of_sweeps(self.sweeps)}" * bool(self.sweeps)
            + f"\n\n{table_of(self.left)}" * bool(self.left)
        )


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the convolution passes of `fn(*args, **kwargs)`, and how each would run on CUDA.

    It only traces `fn`, and needs no GPU. Arrays may be given as `jax.ShapeDtypeStruct`; leaves that are not arrays are
    passed as they are. A pass in a loop has one row, and one whose result is unused has none. The result's `left`
    lists the large operations that stay with XLA.
    """
    with options.changed(target=device.target_gpu(options.current().target).architecture):
        # With `jax_remat3` and the like, only this form shows all bodies.
        jaxpr, own = trace(fn, args, kwargs).lojax.jaxpr.jaxpr, options.current()
        left = tuple(left_to_xla(_needed(jaxpr), own.fuse))
        # What is still on lax is read too, so that a gradient has its right name.
        jaxpr = Fuser(own if is_installed() else replace(own, tuning=None, choose=_left_on_lax))(jaxpr)
    rows = [*_rows(_needed(jaxpr))]
    explanation = Explanation(row for row in rows if row.kind != _SWEEP)
    explanation.sweeps, explanation.left = tuple(row for row in rows if row.kind == _SWEEP), left
    return explanation


def _table_of_sweeps(rows: Iterable[Row]) -> str:
    counts = Counter((row.layer, row.floor_us, row.source) for row in rows)
    cells = [(layer, count, floor, source) for (layer, floor, source), count in counts.items()]
    return tabulate(cells, ("sweep", "times", "H100 floor us", "source"), floatfmt=".1f")


def _needed(jaxpr: Any) -> Any:
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _left_on_lax(problem: Problem, gpu: Gpu) -> Plan:
    raise UnservedError("the function calls lax here: outside accelerate, or in a custom derivative's rule")


def _rows(jaxpr: Any, outer: tuple[str, ...] = ()) -> Iterator[Row]:
    for equation in jaxpr.eqns:
        stack = equation.source_info.name_stack.stack
        names = (
            *outer,
            *(each.name for each in stack if type(each).__name__ == "Scope" and not isinstance(each.name, Scope)),
        )
        inner = (row for body in bodies(equation.params) for row in _rows(body, names))
        if equation.primitive in (GROUP, FUSED, *KINDS):
            rows = inner if equation.primitive is GROUP else [_row(equation)]
            yield from (replace(row, source=f"{source_line(equation)} {'/'.join(names)}".strip()) for row in rows)
        else:
            yield from inner


def _row(equation: JaxprEqn) -> Row:
    kind, convolution = KINDS.get(equation.primitive) or equation.params["kind"], equation.params["convolution"]
    if convolution.options.choose is _left_on_lax:  # A block around the call may have brought a tuning.
        convolution = replace(convolution, options=replace(convolution.options, tuning=None))
    problem = convolution.problem(
        kind, [variable.aval for variable in equation.invars[:2]], equation.params["out_dtype"]
    )
    name = _SWEEP if problem.is_sweep else kind.value
    if 0 in (problem.instances, problem.batch, problem.channels, problem.features):
        return Row(name, problem.summary, "lax", reason="a mapped axis is empty, so nothing is computed")
    gpu, main, way = device.target_gpu(convolution.options.target), problem, ""
    try:
        convolution = convolution.among(devices_of(equation.outvars[0].aval), problem)
        if convolution.fills:
            main, way = borders.described(problem, convolution, gpu)
        if convolution.division.cuts > 1:
            way += f", {convolution.division.summary}"
        plan = convolution.options.plan(main, gpu)
    except UnservedError as reason:
        return Row(name, problem.summary, "lax", reason=str(reason))
    workspace_bytes = problem.instances * plan.workspace_bytes
    row = Row(name, problem.summary, plan.family, plan.tile + way, workspace_bytes, floor_us(problem))
    # That kernel would read the pass's plain result, which has to be written first, unless it is stored anyway.
    is_stored = any(problem.finish.nodes[sink.node].operation == "sum" for sink in problem.finish.stores)
    result_bytes = problem.instances * problem.elements(kind.result) * ITEMSIZE[problem.out_dtype]
    return (
        replace(row, saved_bytes=(2 - is_stored) * result_bytes) if problem.epilogue and not problem.is_sweep else row
    )
