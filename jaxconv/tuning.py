"""Measured choices of plans, which take the place of the planner's."""

import os
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

from tabulate import tabulate

from jaxconv import planner, records
from jaxconv.gpu import Gpu
from jaxconv.plan import Plan
from jaxconv.problem import Problem

VERSION = 1
LAX = "lax"


@dataclass(frozen=True)
class Choice:
    """The fastest plan's family and tile, or the family "lax". `planner_us` is the time of the planner's choice."""

    problem: Problem
    family: str
    tile: str
    us: float
    planner_us: float | None


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `autotune` found. Apply it with `jaxconv.options(tuning=...)`. It prints as a table."""

    _gpu: Gpu
    _choices: tuple[Choice, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file."""
        records.write(path, _File(VERSION, self._gpu, self._choices))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Tuning":
        """Reads a file that `save` wrote. A malformed one raises a ValueError that names the place."""
        stored = records.read(path, _File, VERSION)
        return Tuning(stored.gpu, stored.choices)

    def __repr__(self) -> str:
        cells = [(c.problem.kind, c.problem.summary, c.family, c.tile, c.us, c.planner_us) for c in self._choices]
        return tabulate(cells, ("pass", "layer", "family", "tile", "us", "planner's us"), floatfmt=".1f")

    @cached_property
    def _by_problem(self) -> dict[Problem, Choice]:
        return {replace(choice.problem, rounded_later=False): choice for choice in self._choices}


@dataclass(frozen=True)
class _File:
    version: int
    gpu: Gpu
    choices: tuple[Choice, ...]


def tuned(tuning: Tuning, problem: Problem, gpu: Gpu) -> Plan | str | None:
    """The chosen plan or LAX. It is None if the choice is left to the planner."""
    if gpu != tuning._gpu:
        message = f"the tuning is for {tuning._gpu}, but this program is for {gpu}"
    elif (choice := tuning._by_problem.get(replace(problem, rounded_later=False))) is None:
        return None
    elif choice.family == LAX:
        return LAX
    else:
        for plan in planner.candidates(problem, gpu):
            if (plan.family, plan.tile) == (choice.family, choice.tile):
                return plan
        message = (
            f"the tuning's plan {choice.family!r} {choice.tile!r} for {problem.kind} {problem.summary} no longer exists"
        )
    warnings.warn(f"jaxconv: {message}, so the planner chooses. Run autotune again.", stacklevel=1)
    return None
