"""What the planner needs of a kernel family."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from jaxconv.gpu import Gpu
from jaxconv.plan import Plan, UnservedError
from jaxconv.problem import Problem

T = TypeVar("T")


@dataclass(frozen=True)
class Family(Generic[T]):
    """`tilings` lists the legal ways to run a problem, or raises UnservedError with the reason that there are none.

    Only the `offered` cheapest are built, and only one of each `kind`, so that they are not one idea in variations.
    """

    tilings: Callable[[Problem, Gpu], Iterable[T]]
    cost_us: Callable[[T, Gpu], float]
    build: Callable[[T, Gpu], Plan]
    kind: Callable[[T], Hashable]
    offered: int = 2

    def candidates(self, problem: Problem, gpu: Gpu) -> list[Plan]:
        """Cheapest first."""
        priced = ((self.cost_us(tiling, gpu), tiling) for tiling in self.tilings(problem, gpu))
        best: dict[Hashable, tuple[float, T]] = {}
        for cost, tiling in sorted(priced, key=lambda entry: entry[0]):
            best.setdefault(self.kind(tiling), (cost, tiling))
        if not best:
            raise UnservedError("no tiling fits in shared memory and registers")
        return [replace(self.build(tiling, gpu), cost_us=cost) for cost, tiling in list(best.values())[: self.offered]]
