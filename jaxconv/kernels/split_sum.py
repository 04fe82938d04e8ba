"""Splits a long sum among blocks. Each writes wide partial sums, and a second launch adds them in a fixed order."""

from dataclasses import replace
from math import gcd

from jaxconv.gpu import BYTES_PER_US, Gpu
from jaxconv.kernels.cost import LAUNCH_US
from jaxconv.kernels.epilogue import (
    epilogue_config,
)
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.source import kernel_source
from jaxconv.plan import Launch, Plan
from jaxconv.problem import ITEMSIZE, Problem

_THREADS = 256


def split_counts(problem: Problem, tiles: int, steps: int, slots: int) -> list[int]:
    """The splits worth pricing: none, and those that fill one to three waves of `slots` blocks."""
    most = 1 if problem.epilogue.statistics else max(1, steps // 4)  # The launch that adds the parts gathers none.
    return sorted({1, *(min(most, max(1, waves * slots // tiles)) for waves in (1, 2, 3) if tiles < 2 * slots)})


def split_cost_us(problem: Problem, splits: int) -> float:
    return 0.0 if splits == 1 else LAUNCH_US + problem.instances * _workspace_bytes(problem, splits) / BYTES_PER_US


def with_split_sum(plan: Plan, problem: Problem, gpu: Gpu, splits: int) -> Plan:
    """Completes a plan whose launch writes `splits` partial sums."""
    if splits == 1:
        return plan
    elements, itemsize = problem.elements(problem.kind.result), ITEMSIZE[problem.sum_dtype]
    vector = gcd(elements, 16 // itemsize)
    vectors = elements // vector
    # A small result has too few vectors to fill the GPU, so threads share out its splits too.
    teams = 1
    while teams < 32 and 8 * teams <= splits and problem.instances * vectors * teams < 1024 * gpu.sms:
        teams *= 2
    config = epilogue_config(problem) | {"parts": splits, "vector": vector, "teams": teams, "threads": _THREADS}
    name = "jaxconv_split_sum"
    source = kernel_source("common/split_sum.cuh", "split_sum", name, config)
    launch = Launch(name, source, ceil_div(vectors * teams, _THREADS), _THREADS, _THREADS * vector * itemsize)
    return replace(
        plan,
        tile=f"{plan.tile} split {splits}",
        launches=(*plan.launches, launch),
        workspace_bytes=_workspace_bytes(problem, splits),
    )


def _workspace_bytes(problem: Problem, splits: int) -> int:
    return splits * problem.elements(problem.kind.result) * ITEMSIZE[problem.sum_dtype]
