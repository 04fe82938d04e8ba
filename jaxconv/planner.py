"""Chooses a plan. The choice is a pure function of the problem and the GPU: nothing is timed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

from jaxconv.gpu import OLDEST_CAPABILITY, Gpu
from jaxconv.kernels import halo, im2col, simt
from jaxconv.plan import Plan, UnservedError
from jaxconv.problem import ITEMSIZE, Problem

# A family yields its candidates, cheapest first, or raises UnservedError.
FAMILIES: dict[str, Callable[[Problem, Gpu], Iterator[Plan]]] = {
    "im2col": im2col.candidates,
    "halo": halo.candidates,
    "simt": simt.candidates,
}


def candidates(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every family's plans, cheapest first."""
    _check_served(problem, gpu)
    plans: list[Plan] = []
    for family in FAMILIES.values():
        with suppress(UnservedError):
            plans.extend(family(problem, gpu))
    return sorted(plans, key=lambda plan: plan.cost_us)


@lru_cache(maxsize=1024)
def cheapest(problem: Problem, gpu: Gpu) -> Plan:
    return candidates(problem, gpu)[0]


def _check_served(problem: Problem, gpu: Gpu) -> None:
    for dtype in (problem.dtype, problem.out_dtype):
        if dtype not in ITEMSIZE:
            raise UnservedError(f"the kernels take {', '.join(ITEMSIZE)}, not {dtype}")
    if len(problem.axes) > 3:
        raise UnservedError(f"the kernels take up to 3 spatial axes, not {len(problem.axes)}")
    sizes = (problem.instances, *problem.shape("x"), *problem.shape("w"), *problem.shape("y"))
    if not all(isinstance(size, int) for size in sizes):
        raise UnservedError("the kernels need constant sizes, not symbolic ones")
    if gpu.capability < OLDEST_CAPABILITY:
        raise UnservedError(f"the kernels need sm_{OLDEST_CAPABILITY} or newer, not {gpu.architecture}")
