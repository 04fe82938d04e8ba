"""Reports how each convolution pass of a function would run."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxconv.api import options
from jaxconv.api.explanation import Explanation, Row
from jaxconv.api.install import is_installed
from jaxconv.api.places import Place, naming_modules
from jaxconv.api.remainder import left_to_xla
from jaxconv.api.tracing import trace
from jaxconv.fusion.fuser import Fuser
from jaxconv.fusion.jaxprs.atoms import type_of
from jaxconv.fusion.jaxprs.bodies import bodies
from jaxconv.fusion.layers.alone import AsLowered
from jaxconv.gpu import Gpu, floor_us
from jaxconv.internals import lowered_jaxpr
from jaxconv.ops import borders
from jaxconv.ops.fused import FUSED
from jaxconv.ops.group import GROUP
from jaxconv.ops.lowering import kernels_result
from jaxconv.ops.mesh import devices_of
from jaxconv.ops.primitives import KINDS
from jaxconv.ops.sweep import SWEEP
from jaxconv.plan import Plan, UnservedError, require
from jaxconv.problem import ITEMSIZE, Problem
from jaxconv.runtime import device

_SWEEP = "sweep"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the convolution passes of `fn(*args, **kwargs)`, and how each would run on CUDA.

    It shows `fn` as it is, so give it the accelerated one. With no GPU and no `target` it plans for an H100.

    It only traces `fn`. Arrays may be given as `jax.ShapeDtypeStruct`; leaves that are not arrays are
    passed as they are. A pass in a scan has one row, with its `times`, and an unused one has none. The result's `left`
    lists the large operations that stay with XLA.

    A Keras model takes one batch: `x` for the step of `predict`, or `x, y` for that of `fit`.
    """
    with options.changed(target=device.target_gpu(options.current().target).architecture):
        jaxpr, own = AsLowered()(lowered_jaxpr(trace(fn, args, kwargs, naming_modules))), options.current()
        left = tuple(left_to_xla(_needed(jaxpr), own.fuse))
        # What is still on lax is read too, so that a gradient has its right name.
        jaxpr = Fuser(own if is_installed() else replace(own, tuning=None, choose=_left_on_lax))(jaxpr)
    rows = [*_rows(_needed(jaxpr), Place())]
    explanation = Explanation(row for row in rows if row.kind != _SWEEP)
    explanation.sweeps, explanation.left = tuple(row for row in rows if row.kind == _SWEEP), left
    return explanation


def _needed(jaxpr: Any) -> Any:
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _left_on_lax(problem: Problem, gpu: Gpu) -> Plan:
    raise UnservedError("the function calls lax here: outside accelerate, or in a custom derivative's rule")


def _rows(jaxpr: Any, outer: Place) -> Iterator[Row]:
    for equation in jaxpr.eqns:
        if equation.primitive in (SWEEP, FUSED, *KINDS):
            place, row = outer.of(equation), (_sweep_row if equation.primitive is SWEEP else _row)(equation)
            yield replace(row, source=place.source, times=place.times)
        elif own := [*bodies(equation.params)]:
            place = outer.of(equation)
            rows = (row for body in own for row in _rows(body, place))
            # What is in a group was traced once for all like it.
            yield from (replace(row, source=place.source) for row in rows) if equation.primitive is GROUP else rows


def _sweep_row(equation: JaxprEqn) -> Row:
    sweeping, x = equation.params["sweeping"], type_of(equation.invars[0])
    sweep, gpu = sweeping.sweep(x), device.target_gpu(sweeping.options.target)
    try:
        require(sweep.instances != 0, "a mapped axis is empty, so nothing is computed")
        sweeping.divided(sweep, devices_of(x))
        plan = sweeping.options.plan_sweep(sweep, gpu)
    except UnservedError as reason:
        return Row(_SWEEP, sweep.summary, "lax", reason=str(reason))
    workspace_bytes, least_us = sweep.instances * plan.workspace_bytes, sweep.least_bytes / gpu.rates.bytes_per_us
    return Row(_SWEEP, sweep.summary, plan.family, plan.tile, workspace_bytes, least_us)


def _row(equation: JaxprEqn) -> Row:
    kind, convolution = KINDS.get(equation.primitive) or equation.params["kind"], equation.params["convolution"]
    if convolution.options.choose is _left_on_lax:  # A block around the call may have brought a tuning.
        convolution = replace(convolution, options=replace(convolution.options, tuning=None))
    out_dtype = kernels_result(equation.params["out_dtype"])
    problem = convolution.problem(kind, [variable.aval for variable in equation.invars[:2]], out_dtype)
    name = kind.value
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
    workspace_bytes, tile = problem.instances * plan.workspace_bytes, plan.tile + way
    row = Row(name, problem.summary, plan.family, tile, workspace_bytes, floor_us(problem, gpu), tuned=plan.is_tuned)
    row = replace(row, target=gpu.architecture)
    # That kernel would read the pass's plain result, which has to be written first, unless it is stored anyway.
    is_stored = any(problem.finish.nodes[sink.node].operation == "sum" for sink in problem.finish.stores)
    result_bytes = problem.instances * problem.elements(kind.result) * ITEMSIZE[problem.out_dtype]
    return replace(row, saved_bytes=(2 - is_stored) * result_bytes) if problem.epilogue else row
