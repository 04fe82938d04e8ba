"""The launch that may follow a family's kernel, and joins the parts which that left in the workspace, in a fixed order.

They are either the wide partial sums of a sum that was split among blocks, or the moments of the statistics.
"""

from math import gcd

from jaxconv.gpu import BYTES_PER_US, Gpu
from jaxconv.kernels.cost import LAUNCH_US
from jaxconv.kernels.epilogue import epilogue_config, record_bytes, result_channels
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.source import kernel_source
from jaxconv.plan import Launch, Plan
from jaxconv.problem import ITEMSIZE, Problem

_THREADS = 256


def split_counts(problem: Problem, tiles: int, steps: int, slots: int) -> list[int]:
    """The splits worth pricing: none, and those that fill one to three waves of `slots` blocks."""
    most = 1 if problem.epilogue.statistics else max(1, steps // 4)  # The launch that adds the parts gathers none.
    return sorted({1, *(min(most, max(1, waves * slots // tiles)) for waves in (1, 2, 3) if tiles < 2 * slots)})


def second_launch_us(problem: Problem, splits: int, moment_parts: int) -> float:
    """Moments are written and read in short runs, which takes longer for each byte."""
    traffic = problem.instances * _workspace_bytes(problem, splits, moment_parts) * (4 if splits == 1 else 1)
    return LAUNCH_US + traffic / BYTES_PER_US if traffic else 0.0


def completed(
    family: str, tile: str, launch: Launch, problem: Problem, gpu: Gpu, splits: int, moment_parts: int
) -> Plan:
    """The plan of a kernel that writes `splits` partial sums or, for statistics, `moment_parts` for each channel."""
    launches = [launch]
    if splits > 1:
        tile = f"{tile} split {splits}"
        launches.append(_split_sum(problem, gpu, splits))
    elif problem.epilogue.statistics:
        launches.append(_merge_moments(problem, moment_parts))
    return Plan(family, tile, tuple(launches), _workspace_bytes(problem, splits, moment_parts))


def _split_sum(problem: Problem, gpu: Gpu, splits: int) -> Launch:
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
    return Launch(name, source, ceil_div(vectors * teams, _THREADS), _THREADS, _THREADS * vector * itemsize)


def _merge_moments(problem: Problem, parts: int) -> Launch:
    name, lanes = "jaxconv_merge_moments", 2 if parts >= 64 else 16
    config = epilogue_config(problem, 1, parts) | {"lanes": lanes, "threads": _THREADS}
    source = kernel_source("common/moments.cuh", "merge_moments", name, config)
    return Launch(name, source, ceil_div(result_channels(problem), lanes), _THREADS, _THREADS * record_bytes(problem))


def _workspace_bytes(problem: Problem, splits: int, moment_parts: int) -> int:
    if splits > 1:
        return splits * problem.elements(problem.kind.result) * ITEMSIZE[problem.sum_dtype]
    return problem.epilogue.statistics * moment_parts * problem.shape(problem.kind.result)[-1] * record_bytes(problem)
