"""Times many tilings of a kernel family, and prints the constants of its cost model that would choose best among them.

The layers are those of workloads.csv and fitting.csv. Copy the constants into the family's cost.py.
"""

import random
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from tqdm import tqdm

from benchmarks import results, workloads
from jaxconv import planner
from jaxconv.gpu import H100
from jaxconv.kernels.family import Family
from jaxconv.ops import trial
from jaxconv.ops.convolution import Options
from jaxconv.plan import UnservedError
from jaxconv.problem import Pass, Problem
from jaxconv.runtime import timing


class Sample(NamedTuple):
    """Some tilings of one problem, and their times."""

    problem: Problem
    tilings: list[Any]
    us: Sequence[float] = ()


def sampled(family: Family[Any], problem: Problem, count: int) -> Sample:
    """The cheapest tilings, and as many again from those that the model thinks up to a third slower."""
    try:
        ranked = sorted(family.tilings(problem, H100), key=lambda tiling: family.cost_us(tiling, H100))
    except UnservedError:
        ranked = []
    near = [
        tiling for tiling in ranked[count:] if family.cost_us(tiling, H100) < 4 / 3 * family.cost_us(ranked[0], H100)
    ]
    return Sample(problem, ranked[:count] + random.Random(0).sample(near, min(count, len(near))))


def timed(family: Family[Any], samples: Sequence[Sample]) -> list[Sample]:
    lowered = [
        [trial.lowered(s.problem, family.build(each, H100), Options()) for each in s.tilings] for s in tqdm(samples)
    ]
    with ThreadPoolExecutor(8) as threads:
        programs = list(threads.map(lambda own: [each.compile() for each in own], lowered))
    operands = timing.normal_operands([trial.operand_shapes(sample.problem) for sample in samples])
    batches = ([partial(each, *given) for each in own] for own, given in zip(programs, operands, strict=True))
    times = iter(timing.device_times_us(batches, 5))
    return [sample._replace(us=[next(times) for _ in sample.tilings]) for sample in samples]


def fitted(family: Family[Any], samples: Sequence[Sample], generations: int = 30) -> dict[str, float]:
    """An evolution strategy on the constants' logarithms. The model takes a whole generation as arrays."""
    module = sys.modules[family.cost_us.__module__]
    start = {name: value for name, value in vars(module).items() if re.fullmatch("_[A-Z_]+", name) and name[1] != "_"}

    def losses(steps: np.ndarray) -> np.ndarray:
        with mock.patch.multiple(module, **dict(zip(start, (np.exp(steps) * [*start.values()]).T, strict=True))):
            each = [_loss(np.log([family.cost_us(t, H100) for t in s.tilings]), np.log(s.us)[:, None]) for s in samples]
        return np.mean(each, 0) + 5e-4 * (steps**2).sum(1)

    generator, mean, spread = np.random.default_rng(0), np.zeros(len(start)), np.eye(len(start)) * 0.1
    for _ in range(generations):
        steps = generator.multivariate_normal(mean, spread, 100)
        best = steps[np.argsort(losses(steps))[:18]]
        mean, spread = best.mean(0), 0.65 * spread + 0.35 * (best - mean).T @ (best - mean) / len(best)
    return {name: float(f"{value * np.exp(step):.2g}") for (name, value), step in zip(start.items(), mean, strict=True)}


def _loss(estimates: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Mostly what the pick loses to the best. Estimates must also be near the times, to compare across families."""
    weights, errors = np.exp((estimates.min(0) - estimates) / 0.004), estimates - times
    regret = (weights * (times - times.min())).sum(0) / weights.sum(0)
    return regret + 4 * regret**2 + 0.35 * abs(errors - errors.mean(0)).mean(0) + 0.2 * abs(errors.mean(0))


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "layers, as family/name,")
    parser.add_argument("--family", required=True, choices=("im2col", "halo", "thin", "depthwise", "mma"))
    arguments = parser.parse_args(argv)
    named = {each.label: each for name in ("workloads", "fitting") for each in workloads.read(name)}
    chosen, family = results.chosen(parser, arguments.patterns, named), planner.FAMILIES[arguments.family]
    problems = [planner.with_patches_merged(each.problem(kind)) for each in chosen.values() for kind in Pass]
    samples = [sample for problem in problems if (sample := sampled(family, problem, 5)).tilings]
    if not samples:
        parser.error(f"--family {arguments.family} serves none of these layers")
    constants = fitted(family, timed(family, samples))
    results.write(arguments.json, f"constants_{arguments.family}", [constants])
    print(*(f"{name} = {value:g}" for name, value in constants.items()), sep="\n")


if __name__ == "__main__":
    main()
