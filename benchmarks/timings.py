"""Times tilings of the kernel families, and keeps the times in timings.jsonl.xz for `benchmarks.fit`.

The passes are those of workloads.csv and fitting.csv, the jobs of jobs.py, and the fused passes of the steps.
"""

import json
import lzma
import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import jobs, results, workloads
from benchmarks.steps import estimate
from benchmarks.steps.catalog import STEPS
from benchmarks.trials import timed
from benchmarks.workloads import Workload
from jaxconv import planner, records
from jaxconv.gpu import H100, TARGETS, Gpu
from jaxconv.plan import UnservedError
from jaxconv.problem import Pass, Problem

STORED = Path(__file__).with_name("timings.jsonl.xz")
FITTED = ("im2col", "halo", "stacked", "thin", "depthwise", "banded", "mma")


@dataclass(frozen=True)
class Timing:
    tiling: Any
    by_example: bool
    us: float = 0.0


@dataclass(frozen=True)
class Sample:
    """Some tilings of one family for one problem, on an H100 that is held to the `limits` of a card."""

    family: str
    problem: Problem
    timings: tuple[Timing, ...]
    limits: str = H100.architecture

    @property
    def gpu(self) -> Gpu:
        return H100.held_to(TARGETS[self.limits])

    def layout(self, timing: Timing) -> Any:
        view = planner.views(self.problem)[timing.by_example]
        return planner.FAMILIES[self.family].lay_out(view, self.gpu, timing.tiling)


def sampled(name: str, problem: Problem, count: int, gpu: Gpu = H100) -> Sample:
    """The cheapest tilings, and as many again from those that the model thinks up to a third slower."""
    family, costs = planner.FAMILIES[name], {}
    for by_example, view in planner.views(problem).items():
        with suppress(UnservedError):
            for layout in family.layouts(view, gpu):
                costs[Timing(family.tiling(layout), by_example)] = family.cost_us(layout)
    ranked = sorted(costs, key=costs.__getitem__)
    near = [each for each in ranked[count:] if costs[each] < 4 / 3 * costs[ranked[0]]]
    return Sample(
        name, problem, (*ranked[:count], *random.Random(0).sample(near, min(count, len(near)))), gpu.architecture
    )


def closest(name: str, problems: Iterable[Problem], most: int, gpu: Gpu) -> list[Problem]:
    """The problems where a family is nearest to being chosen, since only there do its costs decide anything."""
    lags = {}
    for problem in problems:
        with suppress(UnservedError):
            own = planner.FAMILIES[name].candidates(planner.views(problem)[False], gpu)[0]
            lags[problem] = own.cost_us / planner.cheapest(problem, gpu).cost_us
    return sorted(random.Random(0).sample(list(lags), len(lags)), key=lags.__getitem__)[:most]


def measured(samples: Sequence[Sample]) -> list[Sample]:
    fields = [
        (s.problem, [planner.built(s.problem, s.gpu, s.family, t.tiling, by_example=t.by_example) for t in s.timings])
        for s in samples
    ]
    return [
        replace(sample, timings=tuple(replace(t, us=round(us, 1)) for t, us in zip(sample.timings, times, strict=True)))
        for sample, times in zip(samples, timed(fields, 5), strict=True)
    ]


def read(path: Path) -> list[Sample]:
    def typed(sample: Sample) -> Sample:
        kind = planner.FAMILIES[sample.family].tiling_type
        return replace(sample, timings=tuple(replace(t, tiling=records.parsed(t.tiling, kind)) for t in sample.timings))

    return [typed(records.parsed(json.loads(line), Sample)) for line in lzma.decompress(path.read_bytes()).splitlines()]


def write(path: Path, samples: Iterable[Sample]) -> None:
    path.write_bytes(lzma.compress("".join(f"{json.dumps(asdict(each))}\n" for each in samples).encode()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "layers, as family/name, jobs, and steps, as steps/name,", json=False, limits=True)
    parser.add_argument("--family", action="append", choices=FITTED, help="time only this family. It may be repeated")
    parser.add_argument("--passes", type=int, default=70, help="passes of each family (default 70)")
    parser.add_argument("--tilings", type=int, default=3, help="the cheapest tilings of each (default 3)")
    parser.add_argument("--file", type=Path, default=STORED, help="the file whose samples these replace or join")
    arguments = parser.parse_args(argv)
    gpu = H100.held_to(TARGETS[arguments.limits or H100.architecture])
    layers = {each.label: each for name in ("workloads", "fitting") for each in workloads.read(name)}
    named = layers | jobs.problems() | {f"steps/{name}": make for name, make in STEPS.items()}
    chosen = results.chosen(parser, arguments.patterns, named).values()
    passes = [each.problem(kind) for each in chosen if isinstance(each, Workload) for kind in Pass]
    of_steps = {
        each: None
        for make in chosen
        if callable(make)
        for each in estimate.jobs(make(), gpu.architecture)
        if isinstance(each, Problem) and (each.epilogue or each.prologues)
    }
    fused = [*(each for each in chosen if isinstance(each, Problem)), *of_steps]
    samples = []
    for name in arguments.family or FITTED:
        samples += [
            sampled(name, each, arguments.tilings, gpu) for each in closest(name, passes, arguments.passes, gpu)
        ]
        if name in ("im2col", "halo", "stacked"):  # An epilogue multiplies their tilings.
            samples += [sampled(name, each, 2 * arguments.tilings, gpu) for each in fused]
        elif planner.FAMILIES[name].takes_prologues:
            samples += [
                sampled(name, each, arguments.tilings, gpu) for each in fused if each.prologues or arguments.limits
            ]
    if not (samples := [each for each in samples if each.timings]):
        parser.error(f"--family must serve some of these layers, got {arguments.family}")
    old = read(arguments.file) if arguments.file.exists() else []
    write(
        arguments.file, {(each.family, each.problem, each.limits): each for each in (*old, *measured(samples))}.values()
    )


if __name__ == "__main__":
    main()
