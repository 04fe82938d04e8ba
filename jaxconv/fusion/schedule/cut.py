"""Finds the cheapest values from which some others can be computed."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from jax.extend.core import JaxprEqn, Var
from scipy.sparse import csgraph, csr_array

from jaxconv.fusion.jaxprs.atoms import bytes_of, is_viewable, variables

T = TypeVar("T", bound=Hashable)
BARRED = 2**24
_STEPS = 1000  # The largest value's cost, in the whole numbers that the cut takes.


def cheapest_cut(targets: Sequence[T], sources: Callable[[T], Iterable[T]], cost: Callable[[T], int]) -> list[T]:
    """Values that separate the targets from all that have no sources. Of equal cuts, the nearest to the targets.

    It is a minimum cut from vertex 0, which feeds the targets, to vertex 1. Each value is an edge between two more.
    """
    places = {each: 2 + 2 * index for index, each in enumerate(targets)}
    edges, values = {(0, place): BARRED for place in places.values()}, list(places)
    for value in values:
        edges[places[value], places[value] + 1] = cost(value)
        own = list(sources(value))
        for source in own:
            if source not in places:
                places[source] = 2 + 2 * len(values)
                values.append(source)
        edges |= {(places[value] + 1, end): BARRED for end in [places[source] for source in own] or [1]}
    if len(values) == len(targets) == 1:
        return values
    reached = _reached(2 + 2 * len(values), tuple(edges.items()))
    return [value for value, place in places.items() if place in reached and place + 1 not in reached]


def fewest_bytes(
    wanted: Sequence[Var], equations: Sequence[JaxprEqn], given: Container[Var], is_cheap: Callable[[JaxprEqn], bool]
) -> list[Var]:
    """The values from which those follow by cheap equations. The `given` cost almost nothing, and constants nothing."""
    makers = {each: equation for equation in equations for each in equation.outvars if each not in given}
    most = max(map(bytes_of, filter(is_viewable, (*wanted, *makers))), default=1)

    def is_made(value: Var) -> bool:
        return (
            value in makers
            and all(map(is_viewable, (value, *variables(makers[value].invars))))
            and is_cheap(makers[value])
        )

    def sources(value: Var) -> list[Var]:
        return variables(makers[value].invars) if is_made(value) else []

    def cost(value: Var) -> int:
        if is_made(value) and not sources(value):
            return 0
        return 1 if value in given or not is_viewable(value) else 2 + min(_STEPS, _STEPS * bytes_of(value) // most)

    return [each for each in cheapest_cut(wanted, sources, cost) if cost(each)] if wanted else []


@lru_cache(maxsize=1024)
def _reached(count: int, edges: tuple[tuple[tuple[int, int], int], ...]) -> set[int]:
    """The vertices on the side of vertex 0. A model's layers ask the same again and again."""
    ends, weights = zip(*edges, strict=True)
    capacities = csr_array((weights, tuple(zip(*ends, strict=True))), (count, count), dtype="int32")
    unused = capacities - csgraph.maximum_flow(capacities, 0, 1).flow
    return set(csgraph.breadth_first_order(unused > 0, 0, return_predecessors=False))
