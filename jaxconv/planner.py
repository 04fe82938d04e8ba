"""Chooses a plan. The choice is a pure function of the problem and the GPU: nothing is timed."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jaxconv.gpu import OLDEST_CAPABILITY, Gpu
from jaxconv.kernels import depthwise, halo, im2col, mma, simt, thin, toeplitz
from jaxconv.kernels.family import Family
from jaxconv.plan import Plan, UnservedError
from jaxconv.problem import ITEMSIZE, MAX_EXTENT, Axis, Pass, Problem

FAMILIES: dict[str, Family[Any]] = {
    "im2col": im2col.FAMILY,
    "halo": halo.FAMILY,
    "thin": thin.FAMILY,
    "depthwise": depthwise.FAMILY,
    "toeplitz": toeplitz.FAMILY,
    "mma": mma.FAMILY,
    "simt": simt.FAMILY,
}


def candidates(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every family's plans, cheapest first."""
    _check_served(problem, gpu)
    problem = with_patches_merged(problem)
    plans: list[Plan] = []
    for family in FAMILIES.values():
        with suppress(UnservedError):
            plans.extend(family.candidates(problem, gpu))
    return sorted(plans, key=lambda plan: plan.cost_us)


@lru_cache(maxsize=1024)
def cheapest(problem: Problem, gpu: Gpu) -> Plan:
    return candidates(problem, gpu)[0]


def check_worthwhile(problem: Problem, gpu: Gpu) -> None:
    """Raises UnservedError where lax is known to be faster."""
    is_plain = problem.instances == problem.groups == 1 and len(problem.axes) <= 2
    is_wide = min(problem.channels, problem.features) >= 128 and all(axis.stride == 1 for axis in problem.axes)
    if 100 <= gpu.capability < 120 and is_plain and is_wide and problem.dtype != "float64":
        raise UnservedError(f"cuDNN runs wide dense layers on {gpu.architecture}'s newer tensor cores, and we do not")


def with_patches_merged(problem: Problem) -> Problem:
    """Windows that tile the last axis are pixels of more channels. The tensors' bytes are the same."""
    *outer, last = problem.axes
    tiles = last.taps == last.stride and last.dilation == 1 and last.low == 0 and last.size == last.out * last.taps
    if problem.groups > 1 or not tiles or problem.channels * last.taps > MAX_EXTENT:
        return problem
    epilogue = replace(problem.epilogue, pixels=last.taps if problem.kind is Pass.BACKWARD_DATA else 1)
    return replace(problem, channels=problem.channels * last.taps, axes=(*outer, Axis(last.out, 1)), epilogue=epilogue)


def _check_served(problem: Problem, gpu: Gpu) -> None:
    for dtype in (problem.dtype, problem.out_dtype):
        if dtype not in ITEMSIZE:
            raise UnservedError(f"the kernels take {', '.join(ITEMSIZE)}, not {dtype}")
    if len(problem.axes) > 3:
        raise UnservedError(f"the kernels take up to 3 spatial axes, not {len(problem.axes)}")
    sizes = (problem.instances, *problem.shape("x"), *problem.shape("w"), *problem.shape("y"))
    if not all(isinstance(size, int) for size in sizes):
        raise UnservedError("the kernels need constant sizes, not symbolic ones")
    counts = (problem.instances, problem.batch, problem.groups * max(problem.channels, problem.features))
    if max(counts) > MAX_EXTENT:
        raise UnservedError(f"the kernels take up to 2**30 instances, examples and channels, but vmap makes {counts}")
    if gpu.capability < OLDEST_CAPABILITY:
        raise UnservedError(f"the kernels need sm_{OLDEST_CAPABILITY} or newer, not {gpu.architecture}")
