"""Checks and times every pass of the layers in workloads.csv, on jaxconv and on lax, in one process."""

import argparse
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from tqdm import tqdm

import jaxconv
from benchmarks import results, tables, workloads
from benchmarks.workloads import Workload
from jaxconv import planner
from jaxconv.api import options
from jaxconv.gpu import Gpu, floor_us
from jaxconv.plan import Plan
from jaxconv.problem import Pass, Problem
from jaxconv.runtime.timing import device_times_us, normal_operands
from tests import separable

# lax does not finish compiling these, because its autotuner waits for very slow kernels of cuDNN's.
_ENDLESS = {
    ("fir_257", "backward_data"),
    ("seed_60118", "backward_weight"),
    ("seed_60123", "forward"),
    ("seed_60123", "backward_data"),
    ("seed_60123", "backward_weight"),
    ("seed_60003", "backward_weight"),
}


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
    torch_us: float | None = None
    contenders: list[Contender] = field(default_factory=list)


class Choice(NamedTuple):
    """Which plans run."""

    every_candidate: bool = False
    family: str | None = None

    def plans(self, problem: Problem, gpu: Gpu) -> list[Plan]:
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
        trial.floor_us, trial.flops = floor_us(problem, gpu), problem.flops
        return plans[index]

    while len(trial.contenders) < max(1, len(plans)):
        with options.changed(strict=True, choose=partial(choose, len(trial.contenders))):
            lowered = lower_with(jaxconv.conv_general_dilated)
        trial.contenders.append(Contender(plans[len(trial.contenders)], lowered))
    if with_lax:
        trial.contenders.append(Contender(None, lower_with(lax.conv_general_dilated)))
    return trial


def checker(trial: Trial) -> Callable[[], None]:
    """Compiles our plans, and gives a function that compares every element of their results with the exact one.

    See tests/separable.py.
    """
    workload, layer, kind = trial.workload, trial.workload.layer, trial.kind
    specs = dict(zip("xwy", layer.specs, strict=True))
    # Mapped elements cycle through three sets of inputs, or through three multiples of one where they share a filter.
    cycle, shares_filter = [index % 3 for index in range(workload.count)], workload.mapped == "xy"
    factors = [separable.factored(layer, seed) for seed in range(min(workload.count, 3))]

    def operand(tensor: str, factors: Any) -> jax.Array:
        sets = [separable.expand(inputs["xwy".index(tensor)], specs[tensor], workload.dtype) for inputs, _ in factors]
        if tensor not in workload.mapped:
            return sets[0]
        return jnp.stack([sets[0] * 2**i for i in range(3)] if shares_filter else sets)[jnp.array(cycle)]

    def wrong_share(result: jax.Array, factors: Any) -> jax.Array:
        shares = []
        for i in range(len(factors)):
            first, *rest = factors[0 if shares_filter else i][1]["yxw".index(kind.result)]
            first *= 2 ** (i * shares_filter * sum(tensor in workload.mapped for tensor in kind.operands))
            part = result[i::3] if workload.mapped else result
            shares.append(separable.wrong_share(part, (first, *rest), specs[kind.result]))
        return jnp.stack(shares).sum()

    ours = [each for each in trial.contenders if each.plan]
    for contender in ours:
        contender.compiled = contender.lowered.compile()
    untuned = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
    made = untuned(lambda factors: [operand(tensor, factors) for tensor in kind.operands]).lower(factors).compile()
    compared = untuned(wrong_share).lower(ours[0].lowered.out_info, factors).compile()

    def check() -> None:
        operands = made(factors)
        for contender in ours:
            contender.wrong_share = float(compared(contender.compiled(*operands), factors))

    return check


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
        "torch_us": trial.torch_us,
    }
    return names | times | plans[0] | ({"candidates": plans} if len(plans) > 1 else {})


def run(trials: Sequence[Trial], arguments: argparse.Namespace) -> None:
    """Compiles everything before the trace starts, and lax alone, because its autotuner needs a quiet GPU."""
    with ThreadPoolExecutor(8) as threads:
        checks = list(tqdm(threads.map(checker, trials), "compiling", len(trials)))
    for contender in tqdm([c for trial in trials for c in trial.contenders if c.plan is None], "compiling lax"):
        contender.compiled = contender.lowered.compile()
    operands = normal_operands([[*map(trial.workload.abstract, trial.kind.operands)] for trial in trials])
    results.await_turn(arguments)
    for check in checks:
        check()
    batches = (
        [partial(contender.compiled, *each) for contender in trial.contenders]
        for trial, each in zip(tqdm(trials, "timing"), operands, strict=True)
    )
    for contender, time_us in zip(
        (c for t in trials for c in t.contenders), device_times_us(batches, arguments.repeats), strict=True
    ):
        contender.time_us = time_us


def time_torch(trials: Sequence[Trial], repeats: int) -> None:
    from benchmarks.torch_peer import torch_call

    for trial in tqdm(trials, "tuning PyTorch"):  # It keeps its choices, so no tuning falls within the trace.
        torch_call(trial.workload, trial.kind)
    times = device_times_us(([torch_call(trial.workload, trial.kind)] for trial in trials), repeats)
    for trial, time_us in zip(trials, times, strict=True):
        trial.torch_us = round(time_us, 1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "layers, as family/name,", limits=True)
    parser.add_argument("--no-lax", action="store_true", help="leave lax out, which takes minutes to compile")
    parser.add_argument("--torch", action="store_true", help="also time PyTorch's cuDNN")
    parser.add_argument("--candidates", action="store_true", help="time every candidate plan, not only the cheapest")
    parser.add_argument("--family", choices=planner.FAMILIES, help="use only this family's kernels")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--held-out", action="store_true", help="run held_out.csv: layers that nothing was tuned on")
    files.add_argument("--csv", type=Path, help="run the layers of this file, such as benchmarks/cliffs.csv")
    parser.add_argument("--repeats", type=int, default=9, help="calls of each contender (default 9)")
    arguments = parser.parse_args(argv)
    if arguments.repeats < 1:
        parser.error(f"--repeats must be 1 or more, got {arguments.repeats}")
    if arguments.torch:
        results.make_room_for_torch(parser)
    if arguments.csv and not arguments.csv.is_file():
        parser.error(f"--csv must name a file, got {arguments.csv}")
    name = "held_out" if arguments.held_out else "workloads"
    layers = workloads.from_file(arguments.csv) if arguments.csv else workloads.read(name)
    chosen = results.chosen(parser, arguments.patterns, {each.label: each for each in layers}).values()
    if any(each.dtype == "float64" for each in chosen):
        jax.config.update("jax_enable_x64", True)

    choice = Choice(arguments.candidates, arguments.family)
    section = arguments.csv.stem if arguments.csv else name if arguments.held_out else arguments.limits or "layers"
    trials = [
        lower(each, kind, choice, with_lax=not arguments.no_lax and (each.name, kind) not in _ENDLESS)
        for each in tqdm(chosen, "planning")
        for kind in each.passes
    ]
    run(trials, arguments)
    rows = results.write(arguments.json, section, [*map(record, trials)])
    if arguments.torch:
        time_torch([trial for trial in trials if not trial.workload.mapped], arguments.repeats)
        rows = results.write(arguments.json, section, [*map(record, trials)])
    print(tables.plans(rows), tables.families(rows), *[tables.picks(rows)] * arguments.candidates, sep="\n\n")
    if any(contender.wrong_share for trial in trials for contender in trial.contenders):
        sys.exit("some results are wrong")


if __name__ == "__main__":
    main()
