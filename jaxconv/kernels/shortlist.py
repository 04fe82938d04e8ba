"""Narrows a family's tilings to the few that it offers."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

from jaxconv.plan import UnservedError

T = TypeVar("T")


def shortlist(priced: Iterable[tuple[float, Hashable, T]], count: int) -> list[T]:
    """The cheapest of (cost, kind, tiling), one of each kind, so that the list is not one idea in small variations."""
    best: dict[Hashable, T] = {}
    for _, kind, tiling in sorted(priced, key=lambda entry: entry[0]):
        best.setdefault(kind, tiling)
    if not best:
        raise UnservedError("no tiling fits in shared memory and registers")
    return list(best.values())[:count]
