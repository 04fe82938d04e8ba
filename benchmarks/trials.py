"""Times given plans of given problems."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tqdm import tqdm

from jaxconv.ops import trial
from jaxconv.ops.convolution import Options
from jaxconv.plan import Plan
from jaxconv.problem import Problem
from jaxconv.runtime import timing


def timed(
    fields: Sequence[tuple[Problem, Sequence[Plan]]],
    repeats: int,
    *,
    check: bool = False,
    before_timing: Callable[[], None] = lambda: None,
) -> list[list[float]]:
    """The microseconds of each problem's plans. With `check`, a wrong result ends the program."""

    def compiled(problem: Problem, lowered: Sequence[Any]) -> list[Any]:
        programs = [each.compile() for each in lowered]
        if check and not all(map(trial.checker(problem), programs)):
            raise SystemExit(f"a result of {problem.kind} {problem.summary} is wrong")
        return programs

    with ThreadPoolExecutor(4) as threads:
        started = [
            threads.submit(compiled, problem, [trial.lowered(problem, plan, Options()) for plan in plans])
            for problem, plans in tqdm(fields, "compiling", mininterval=5)
        ]
        programs = [each.result() for each in started]
    operands = timing.normal_operands([trial.operand_shapes(problem) for problem, _ in fields])
    before_timing()
    batches = ([partial(each, *given) for each in own] for own, given in zip(programs, operands, strict=True))
    times = iter(timing.device_times_us(batches, repeats))
    return [[next(times) for _ in plans] for _, plans in fields]
