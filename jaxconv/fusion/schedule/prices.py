"""Keeps an epilogue, a sweep or a prologue only if it adds less time than the same work would take without it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf, prod

import jax

from jaxconv import planner
from jaxconv.epilogue import Varies
from jaxconv.fusion.assign.graph import Node
from jaxconv.fusion.emit.groups import PassCall
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.schedule.expressions import Record
from jaxconv.fusion.schedule.sweeps import SweepRecord, sweep_filter
from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import CYCLES_PER_US, LAUNCH_US, kernel_us
from jaxconv.kernels.prologue import load_of
from jaxconv.ops import borders
from jaxconv.ops.primitives import KINDS
from jaxconv.plan import UnservedError, require
from jaxconv.problem import Pass, Problem

_XLA_FACTOR = 1.2  # On an H100, XLA's kernels between our passes take 1.1 to 1.4 times as long as their bytes.
_XLA_INSTRUCTIONS = 2  # For each of an epilogue's. XLA also rounds 16-bit values after every operation.
_CALL_US = 3
_PROLOGUE_MARGIN = 1.04  # A pass's price is less certain than a sweep's.
_LEAST_GAIN_US = 4
_REPEAT_CYCLES = 2  # For each instruction of a warp.


def check_pays(result: Node, record: Record, stores: Sequence[Node], gpu: Gpu, *, spares_kernel: bool) -> None:
    """Raises UnservedError, with the reason, unless it does.

    Without `spares_kernel`, only pointwise work reads the stores, and XLA would compute them on the way to that.
    """
    assert result.equation
    convolution, operands = result.equation.params["convolution"], [each.aval for each in result.inputs]
    plain = convolution.problem(KINDS[result.equation.primitive], operands, result.aval.dtype)
    if not convolution.options.strict:
        planner.check_worthwhile(plain, gpu)
    fused = replace(plain, epilogue=record.epilogue)
    if convolution.fills:
        plain, fused = (borders.main_problem(each, convolution) for each in (plain, fused))
    fused_us, read = planner.cheapest(fused, gpu).cost_us, _bytes(result)
    for leaf, operand in zip(record.leaves, record.epilogue.operands, strict=True):
        read += _bytes(leaf.node)
        if operand.varies is Varies.ALL and not frames.is_full(leaf.frame):
            fused_us += kernel_us(0, result.size * leaf.node.aval.dtype.itemsize)
    if spares_kernel and convolution.fills:
        # Beside its borders, a long epilogue takes up to half as long again as its price. A sweep keeps to its bytes.
        xla_us = kernel_us(0, read + sum(_bytes(node) for node in stores if node is not result)) / _XLA_FACTOR
    elif spares_kernel:
        written = sum(_bytes(node) for node in stores if node is not result)
        xla_us = kernel_us(_xla_cycles(record, result.size, gpu), read + written)
    else:
        xla_us = kernel_us(0, read) - kernel_us(0, sum(map(_bytes, stores)))
    xla_us = _XLA_FACTOR * xla_us + LAUNCH_US * bool(record.epilogue.reductions)  # XLA too takes a sum in two steps.
    require(not planner.takes_at_most(plain, gpu, fused_us - xla_us), "it would slow the pass by more than it saves")


def sweep_pays(record: SweepRecord, gpu: Gpu) -> bool:
    """A call of ours costs the host more than a kernel in XLA's CUDA graph, so it must gain some microseconds."""
    ours_us, xla_us = sweep_us(record, gpu)
    return ours_us + _CALL_US < xla_us


def check_prologue_pays(changed: Mapping[PassCall, PassCall], saved_us: float, gpu: Gpu) -> None:
    """Raises UnservedError unless the passes slow down by less than is saved elsewhere."""
    saved_us -= _LEAST_GAIN_US
    pairs = [(old.problem, new.problem) for old, new in changed.items()]
    # Planning takes long, so each pass starts with the least that it could add.
    added = [_repeats_us(new, gpu) - _repeats_us(old, gpu) for old, new in pairs]
    require(sum(added) < saved_us, "it is too small, or the passes load each value too often")
    for call, (old, _) in zip(changed, pairs, strict=True):
        if not call.convolution.options.strict:
            planner.check_worthwhile(old, gpu)
    olds = [planner.cheapest(old, gpu).cost_us for old, _ in pairs]
    news = [
        max(us + more, kernel_us(0, new.least_bytes)) for us, more, (_, new) in zip(olds, added, pairs, strict=True)
    ]
    for index in range(len(pairs) + 1):
        require(sum(news) * _PROLOGUE_MARGIN - sum(olds) < saved_us, "it would slow the passes by more than it saves")
        news[index : index + 1] = [planner.cheapest(new, gpu).cost_us for _, new in pairs[index : index + 1]]


def _repeats_us(problem: Problem, gpu: Gpu) -> float:
    """Wide layers load the source again for each tap of an outer axis, and that work of a prologue is never hidden."""
    if min(problem.channels, problem.features) <= 32:
        return 0
    loads = prod(axis.taps / axis.stride ** (problem.kind is not Pass.BACKWARD_DATA) for axis in problem.axes[:-1])
    values = problem.instances * problem.elements(problem.kind.operands[0]) * max(0, loads - 1)
    return _REPEAT_CYCLES * values * load_of(problem, 0).instructions / (128 * gpu.sms) / CYCLES_PER_US


def sweep_us(record: SweepRecord, gpu: Gpu) -> tuple[float, float]:
    """Our time, and XLA's."""
    source, convolution = record.inputs[0], record.convolution
    x = jax.ShapeDtypeStruct(source.frame.base_shape, source.node.aval.dtype)
    problem = convolution.problem(Pass.FORWARD, [x, sweep_filter(convolution, x)], x.dtype)
    xla_us = kernel_us(_xla_cycles(record, x.size, gpu), problem.least_bytes)
    xla_us = _XLA_FACTOR * xla_us + LAUNCH_US * bool(record.epilogue.reductions)
    try:
        return planner.cheapest(problem, gpu).cost_us, xla_us
    except UnservedError:
        return inf, xla_us


def _xla_cycles(record: Record, size: int, gpu: Gpu) -> float:
    return _XLA_INSTRUCTIONS * record.epilogue.instructions * size / (128 * gpu.sms)


def _bytes(node: Node) -> int:
    return node.size * node.aval.dtype.itemsize
