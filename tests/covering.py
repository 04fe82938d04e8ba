"""Chooses few kernels and cases that between them take every path. With `--exhaustive` all run."""

import re
from zlib import crc32

import pytest

EXHAUSTIVE = False


def switches(plan):
    """The values in a plan's configs that select code: types, flags, enums, and whether a count is 0, 1 or more."""
    found = set()
    for launch in plan.launches:
        for name, value in re.findall(r"(\w+)(?:\[\])? = ([^,;{}]+)", launch.source.rpartition("struct Config")[2]):
            is_count = re.fullmatch(r"-?\d+", value)
            if is_count or re.fullmatch(r"[\w:]+", value):
                found.add((launch.name, name, max(-1, min(int(value), 2)) if is_count else value))
    return found


def covering(features):
    """Few keys that have all the features between them. It takes the one that adds most, again and again."""
    missing, chosen = set().union(*features.values()), set()
    while missing:
        best = max(features, key=lambda key: len(features[key] & missing))
        chosen.add(best)
        missing -= features[best]
    return chosen


def two(problem, plans):
    """The cheapest plan, and another that changes from problem to problem."""
    return [*dict.fromkeys([plans[0], plans[crc32(f"{problem.kind} {problem.summary}".encode()) % len(plans)]])]


def one_of_each_family(problem, plans):
    return [*{plan.family: plan for plan in reversed(plans)}.values()]


def cases(values, is_quick):
    """Parameters of a test. Those for which `is_quick(index, value)` is false are marked `exhaustive`."""
    return [
        pytest.param(
            *(each if isinstance(each, tuple) else [each]), marks=[pytest.mark.exhaustive] * (not is_quick(i, each))
        )
        for i, each in enumerate(values)
    ]


def every(step, values):
    return cases(values, lambda index, _: index % step == 0)
