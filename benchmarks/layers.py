"""Checks and times every pass of the layers in workloads.csv, on jaxconv and on lax, in one process."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from tabulate import tabulate
from tqdm import tqdm

import jaxconv
from benchmarks import workloads
from benchmarks.timing import device_times_us
from benchmarks.workloads import Workload
from jaxconv import planner
from jaxconv.api import options
from jaxconv.gpu import TARGETS, Gpu, floor_us
from jaxconv.plan import Plan
from jaxconv.problem import Pass, Problem
from jaxconv.runtime import device, nvrtc
from tests import separable


@dataclass
class Contender:
    """One way to run a pass: one of our plans, or lax if `plan` is None."""

    plan: Plan | None
    lowered: Any
    compiled: Any = None
    wrong_share: float = 0.0
    time_us: float = 0.0


@dataclass
class Trial:
    """One pass of one layer. Its first contender is the planner's choice."""

    workload: Workload
    kind: Pass
    floor_us: float = 0.0
    flops: int = 0
    contenders: list[Contender] = field(default_factory=list)


class Choice(NamedTuple):
    """Which plans run. `limits` plans as for another architecture, but with this GPU's SMs."""

    every_candidate: bool = False
    family: str | None = None
    limits: str | None = None

    def plans(self, problem: Problem, gpu: Gpu) -> list[Plan]:
        gpu = replace(TARGETS[self.limits], sms=gpu.sms) if self.limits else gpu
        plans = [plan for plan in planner.candidates(problem, gpu) if self.family in (None, plan.family)]
        if not plans:
            raise SystemExit(f"--family {self.family} does not serve {problem}")
        return plans if self.every_candidate else plans[:1]


def lower(workload: Workload, kind: Pass, choice: Choice, *, with_lax: bool) -> Trial:
    trial, operands = Trial(workload, kind), [workload.abstract(tensor) for tensor in kind.operands]
    plans: list[Plan] = []

    def lower_with(convolve: Callable[..., jax.Array]) -> Any:
        return jax.jit(workload.function(kind, convolve)).trace(*operands).lower(lowering_platforms=("cuda",))

    def choose(index: int, problem: Problem, gpu: Gpu) -> Plan:
        plans[:] = plans or choice.plans(problem, gpu)
        trial.floor_us, trial.flops = floor_us(problem), problem.flops
        return plans[index]

    while len(trial.contenders) < max(1, len(plans)):
        with options.changed(strict=True, choose=partial(choose, len(trial.contenders))):
            lowered = lower_with(jaxconv.conv_general_dilated)
        trial.contenders.append(Contender(plans[len(trial.contenders)], lowered))
    if with_lax:
        trial.contenders.append(Contender(None, lower_with(lax.conv_general_dilated)))
    return trial


def check(trial: Trial) -> None:
    """Compiles our plans, and compares every element of their results with the exact one. See tests/separable.py."""
    workload, layer = trial.workload, trial.workload.layer
    specs = dict(zip("xwy", layer.specs, strict=True))
    elements = [separable.factored(layer, seed) for seed in range(min(workload.count, 3))]
    # Mapped elements cycle through three sets of inputs, or through three multiples of one where they share a filter.
    cycle = [index % 3 for index in range(workload.count)]
    shares_filter = workload.mapped == "xy"

    def operand(tensor: str) -> jax.Array:
        sets = [separable.expand(inputs["xwy".index(tensor)], specs[tensor], workload.dtype) for inputs, _ in elements]
        if tensor not in workload.mapped:
            return sets[0]
        return jnp.stack([sets[0] * 2**i for i in range(3)] if shares_filter else sets)[jnp.array(cycle)]

    operands = [operand(tensor) for tensor in trial.kind.operands]
    for contender in trial.contenders:
        if contender.plan is None:
            continue
        contender.compiled = contender.lowered.compile()
        result = contender.compiled(*operands)
        for i, (_, results) in enumerate(elements):
            first, *rest = results["yxw".index(trial.kind.result)]
            if shares_filter:
                first, *rest = elements[0][1]["yxw".index(trial.kind.result)]
                first = first * 2 ** (i * sum(tensor in workload.mapped for tensor in trial.kind.operands))
            part = result[i::3] if workload.mapped else result
            contender.wrong_share += float(separable.wrong_share(part, (first, *rest), specs[trial.kind.result]))


@cache
def _normal_values(count: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0, impl="rbg"), (count,), jnp.float32)


def timed_batches(trials: Sequence[Trial]) -> Iterator[list[Callable[[], jax.Array]]]:
    """Times are taken on normal values: the tensor cores draw more power on those, and run slower, than on integers."""
    pool = _normal_values(max(prod(t.workload.abstract(tensor).shape) for t in trials for tensor in "xwy"))
    makers = [jax.jit(partial(_cut, like=[t.workload.abstract(tensor) for tensor in t.kind.operands])) for t in trials]
    with ThreadPoolExecutor() as threads:
        compiled = list(threads.map(lambda maker: maker.lower(pool).compile(), makers))

    def batches() -> Iterator[list[Callable[[], jax.Array]]]:
        for trial, make in zip(tqdm(trials, "timing"), compiled, strict=True):
            operands = jax.block_until_ready(make(pool))
            yield [partial(contender.compiled, *operands) for contender in trial.contenders]

    return batches()


def _cut(pool: jax.Array, like: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    return [pool[: each.size].reshape(each.shape).astype(each.dtype) for each in like]


def record(trial: Trial) -> dict[str, Any]:
    plans = [
        {"kernels": c.plan.family, "tile": c.plan.tile, "estimate_us": round(c.plan.cost_us, 1)}
        | {"us": round(c.time_us, 1), "right": c.wrong_share == 0}
        for c in trial.contenders
        if c.plan is not None
    ]
    last = trial.contenders[-1]
    names = {"family": trial.workload.family, "name": trial.workload.name, "pass": trial.kind.value}
    times = {
        "flops": trial.flops,
        "floor_us": round(trial.floor_us, 2),
        "lax_us": None if last.plan else round(last.time_us, 1),
    }
    return names | times | plans[0] | ({"candidates": plans} if len(plans) > 1 else {})


def tables(records: Sequence[dict[str, Any]]) -> str:
    def ratios(rows: Sequence[dict[str, Any]]) -> list[float | None]:
        speed_up = geometric_mean(row["lax_us"] / row["us"] for row in rows) if rows[0]["lax_us"] else None
        return [speed_up, geometric_mean(row["us"] / row["floor_us"] for row in rows)]

    passes = [
        [
            *(row[key] for key in ("name", "pass", "kernels", "tile", "us")),
            *(row["flops"] / row["us"] / 1e6, row["lax_us"], *ratios([row]), "" if row["right"] else "WRONG"),
        ]
        for row in (record | plan for record in records for plan in record.get("candidates", [{}]))
    ]
    groups = {family: [row for row in records if row["family"] == family] for family in (r["family"] for r in records)}
    families = [[name, len(rows), *ratios(rows)] for name, rows in (groups | {"all": records}).items()]
    pass_headers = ("layer", "pass", "kernels", "tile", "us", "TFLOP/s", "lax us", "speed-up", "x floor", "")
    return "\n\n".join(
        tabulate(rows, headers, tablefmt="github", floatfmt=".2f")
        for rows, headers in ((passes, pass_headers), (families, ("family", "passes", "speed-up", "x floor")))
    )


def run(trials: Sequence[Trial], repeats: int) -> None:
    """Compiles everything before the trace starts, and lax alone, because its autotuner needs a quiet GPU."""
    with ThreadPoolExecutor(8) as threads:
        list(tqdm(threads.map(check, trials), "compiling and checking", len(trials)))
    for contender in tqdm([c for trial in trials for c in trial.contenders if c.plan is None], "compiling lax"):
        contender.compiled = contender.lowered.compile()
    times = device_times_us(timed_batches(trials), repeats)
    for contender, time_us in zip((c for trial in trials for c in trial.contenders), times, strict=True):
        contender.time_us = time_us


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run the layers whose family/name matches one of these regexes")
    parser.add_argument("--no-lax", action="store_true", help="leave lax out, which takes minutes to compile")
    parser.add_argument("--candidates", action="store_true", help="time every candidate plan, not only the cheapest")
    parser.add_argument("--family", choices=planner.FAMILIES, help="use only this family's kernels")
    parser.add_argument(
        "--limits", choices=TARGETS, help="plan within the instructions and memory of this architecture"
    )
    parser.add_argument("--held-out", action="store_true", help="add held_out.csv: layers that nothing was tuned on")
    parser.add_argument("--repeats", type=int, default=9, help="calls of each contender (default 9)")
    parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"), help="where to write the results")
    arguments = parser.parse_args(argv)
    try:
        pattern = re.compile("|".join(arguments.patterns))
    except re.error as error:
        parser.error(f"patterns must be regular expressions, got {arguments.patterns}: {error}")
    chosen = [
        workload
        for workload in workloads.read(arguments.held_out)
        if pattern.search(f"{workload.family}/{workload.name}")
    ]
    if not chosen:
        parser.error(f"no family/name in workloads.csv matches {arguments.patterns}")
    if arguments.repeats < 1:
        parser.error(f"--repeats must be 1 or more, got {arguments.repeats}")
    if device.present_gpu() is None:
        parser.error("the benchmark needs an NVIDIA GPU, and JAX finds none")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)

    trials = [
        lower(
            workload,
            kind,
            Choice(arguments.candidates, arguments.family, arguments.limits),
            with_lax=not arguments.no_lax,
        )
        for workload in tqdm(chosen, "planning")
        for kind in Pass
    ]
    run(trials, arguments.repeats)
    records = [record(trial) for trial in trials]
    setting = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "nvrtc": "{}.{}".format(*nvrtc.version())}
    arguments.json.write_text(json.dumps(setting | {"passes": records}, indent=1) + "\n")
    print(tables(records))
    if any(contender.wrong_share for trial in trials for contender in trial.contenders):
        sys.exit("some results are wrong")


if __name__ == "__main__":
    main()
