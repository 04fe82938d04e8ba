import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from hashlib import sha256
from operator import le
from statistics import geometric_mean

import jax
import pytest

from benchmarks import workloads
from jaxconv import planner
from jaxconv.builder import Builder
from jaxconv.epilogue import Action, Varies
from jaxconv.gpu import H100, TARGETS
from jaxconv.kernels.cost import LAUNCH_US, kernel_us
from jaxconv.kernels.mma import family as mma
from jaxconv.kernels.source import ROOT, Config, kernel_source
from jaxconv.ops import trial
from jaxconv.ops.convolution import Options
from jaxconv.plan import UnservedError
from jaxconv.problem import Axis, Pass, Problem
from jaxconv.rewrites.route import Route
from jaxconv.runtime import timing
from tests import covering


def problem(kind, batch, size, channels, features, taps=3, stride=1, groups=1, dtype="bfloat16"):
    axis = Axis(size, taps, stride, 1, taps // 2, taps // 2)
    return Problem(kind, 1, batch, groups, channels, features, (axis, axis), dtype, dtype)


@pytest.mark.parametrize("kind", Pass)
def test_a_narrow_volume_stacks_its_taps(kind):
    flat = problem(kind, 2, 100, 32, 32)
    assert planner.cheapest(replace(flat, axes=flat.axes[:1] * 3), H100).family == "stacked"


@pytest.mark.parametrize("kind", Pass)
@pytest.mark.parametrize(
    ("sizes", "family"),
    [
        ({"size": 20, "channels": 512, "features": 768, "stride": 2}, "im2col"),
        ({"size": 20, "channels": 512, "features": 768, "taps": 1}, "im2col"),
        ({"size": 100, "channels": 64, "features": 64}, "halo"),
        ({"size": 20, "channels": 100, "features": 250}, "mma"),
        ({"size": 100, "channels": 3, "features": 40, "taps": 5}, "thin"),
        ({"size": 30, "channels": 8, "features": 8, "groups": 24}, "thin"),
        ({"size": 30, "channels": 1, "features": 1, "groups": 200}, "depthwise"),
        ({"size": 20, "channels": 64, "features": 64, "dtype": "float64"}, "mma"),
    ],
)
def test_each_family_gets_the_layers_that_it_is_for(kind, sizes, family):
    assert planner.cheapest_on(Route(problem(kind, 96, **sizes)), H100).family == family


@pytest.mark.parametrize("kind", Pass)
@pytest.mark.parametrize("target", TARGETS)
def test_every_candidate_fits_its_gpu(kind, target):
    gpu = TARGETS[target]
    for case in (problem(kind, 64, 30, 192, 320), problem(kind, 1, 7, 3, 5), problem(kind, 8, 50, 1, 1, 7, groups=96)):
        plans = planner.candidates(case, gpu)
        assert {plan.family for plan in plans} > {"simt"} or gpu.capability < 80
        assert planner.cheapest(case, gpu).cost_us == min(plan.cost_us for plan in plans) > 0
        for launch in (launch for plan in plans for launch in plan.launches):
            assert launch.shared_bytes <= gpu.shared_bytes
            assert launch.threads in range(32, 1025, 32)
            assert 0 < min(launch.blocks, launch.max_blocks) < 2**31
            assert launch.blocks % launch.cluster == 0
            assert gpu.capability == 90 or (launch.cluster, launch.maps) == (1, ())


def test_the_plans_are_the_same_in_every_process():
    """Python's hashes of strings differ between processes, and with them the order of a set."""
    command = [sys.executable, "-m", __name__]
    printed = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, text=True) for seed in "12"}
    assert printed == {f"{digest_of_plans()}\n"}


def digest_of_plans():
    layers = ((64, 30, 192, 320), (16, 50, 3, 40), (8, 50, 1, 1, 9, 1, 96))
    plans = [planner.candidates(problem(kind, *sizes), H100) for kind in Pass for sizes in layers]
    return sha256(repr(plans).encode()).hexdigest()


@pytest.mark.parametrize("workload", covering.every(12, workloads.read("held_out")), ids=lambda workload: workload.name)
def test_the_short_search_misses_little(workload):
    for each in map(workload.problem, Pass):
        first, *others = planner.candidates(each, H100)
        assert first == planner.cheapest(each, H100)
        assert first.cost_us <= 1.03 * others[0].cost_us


@pytest.mark.parametrize("workload", covering.every(4, [*workloads.read("held_out"), *workloads.read("cliffs")]))
def test_no_mma_layout_beats_the_bound_that_spares_pricing_them(workload):
    with jax.enable_x64(workload.dtype == "float64"):
        for each in map(workload.problem, workload.passes):
            each = replace(each, exact=False)
            layouts = [*mma.layouts(each, H100)]
            shapes = [(own.rows, own.columns, own.warp_rows, own.warp_columns) for own in layouts]
            assert layouts
            assert all(map(le, mma.least_us(each, H100, shapes), map(mma.cost_us, layouts)))


def test_a_small_weight_gradient_is_split_to_fill_the_gpu():
    plan = planner.cheapest(problem(Pass.BACKWARD_WEIGHT, 128, 40, 64, 64), H100)
    assert plan.launches[0].blocks > 0.9 * H100.sms
    assert len(plan.launches) == 2


GROWN = [
    each
    for each in workloads.read("held_out")
    if each.name.startswith(("vgg16_conv2", "yolov8", "segformer_mix", "retinanet", "pix2pix_up"))
]


def at_ten_times_the_batch(workload):
    return [replace(own, batch=own.batch * factor) for own in map(workload.problem, Pass) for factor in (1, 10)]


@pytest.mark.parametrize("workload", covering.every(5, workloads.read("held_out")), ids=lambda workload: workload.name)
def test_cost_and_workspace_grow_no_faster_than_the_batch(workload):
    """A sum may be too short to split at the smaller batch. Splits only fill the GPU, which bounds their workspace."""
    problems = at_ten_times_the_batch(workload)
    plans = [planner.candidates(each, H100)[0] for each in problems]
    for problem, small, large in zip(problems[::2], plans[::2], plans[1::2], strict=True):
        saved_by_l2_us = (
            problem.least_bytes / H100.rates.bytes_per_us + LAUNCH_US - kernel_us(H100, 0, problem.least_bytes)
        )
        assert large.cost_us <= 10 * (small.cost_us + saved_by_l2_us)
        assert large.workspace_bytes <= (10 * small.workspace_bytes or 3 * H100.sms * 256 * 256 * 4)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.exhaustive
def test_time_grows_no_faster_than_the_batch():
    problems = [each for workload in GROWN for each in at_ten_times_the_batch(workload)]
    lowered = [trial.lowered(each, planner.cheapest(each, H100), Options()) for each in problems]
    with ThreadPoolExecutor(8) as threads:
        programs = list(threads.map(lambda each: each.compile(), lowered))
    operands = timing.normal_operands([*map(trial.operand_shapes, problems)])
    times = timing.device_times_us(
        ([partial(program, *given)] for program, given in zip(programs, operands, strict=True)), 5
    )
    growths = [large / small for small, large in zip(times[::2], times[1::2], strict=True)]
    print("growths", *(f"{each:.1f}" for each in growths))
    assert geometric_mean(growths) <= 10
    assert max(growths) <= 12  # Only the smaller batch may fit in L2.


def test_what_no_family_serves_has_a_reason():
    case = problem(Pass.FORWARD, 1, 8, 8, 8)
    with pytest.raises(UnservedError, match="sm_75 or newer, not sm_70"):
        planner.cheapest(case, replace(TARGETS["sm_75"], capability=70))
    with pytest.raises(UnservedError, match="vmap makes"):
        planner.cheapest(replace(case, batch=2**31), H100)


def test_each_config_is_declared_alike_in_python_and_in_cuda():
    text = "".join(path.read_text() for path in ROOT.rglob("*.cuh"))
    concepts = dict(re.findall(r"^concept (\w+Config) =(.*?\};)$", text, re.DOTALL | re.MULTILINE))
    assert concepts.keys() == {config.__name__ for config in Config.__subclasses__()}
    for config in Config.__subclasses__():
        parts = {field.type.__name__ for field in fields(config) if field.type in Config.__subclasses__()}
        own = {field.name for field in fields(config) if field.type not in Config.__subclasses__()}
        assert set(re.findall(r"(\w+Config)<C>", concepts[config.__name__])) == parts, config
        assert set(re.findall(r"C::(\w+)", concepts[config.__name__])) == own, config


def test_an_epilogue_with_too_many_buffers_has_a_reason():
    builder = Builder()
    builder.store(sum((builder.operand("float32", Varies.ALL) for _ in range(29)), builder.sum), "float32")
    with pytest.raises(UnservedError, match="up to 29 operands and sinks, not 30"):
        planner.cheapest(replace(problem(Pass.FORWARD, 1, 8, 8, 8), epilogue=builder.build()), H100)


def test_text_cannot_reach_a_kernels_source():
    with pytest.raises(TypeError, match="integers, enums and records"):
        kernel_source("common/types.cuh", "f", "f", {"threads": "128"})


if __name__ == "__main__":
    print(digest_of_plans())


@pytest.mark.parametrize("kind", Pass)
def test_a_bound_on_a_pass_agrees_with_its_cheapest_plan(kind):
    for each in (
        problem(kind, 64, 28, 128, 128),
        problem(kind, 32, 56, 96, 96, taps=1),
        problem(kind, 8, 56, 1, 1, 7, groups=96),
    ):
        time_us = planner.cheapest(each, H100).cost_us
        assert [planner.takes_at_most(each, H100, time_us * scale) for scale in (0.999, 1)] == [False, True]


@pytest.mark.parametrize("gpu", [H100, TARGETS["sm_80"]], ids=str)
def test_launches_overlap_only_within_a_call(gpu):
    builder = Builder()
    builder.reduce(Action.MOMENTS, builder.store(builder.sum, "bfloat16"))
    small = problem(Pass.FORWARD, 1, 7, 512, 512)
    depthwise = problem(Pass.BACKWARD_WEIGHT, 64, 28, 1, 1, taps=7, groups=64)
    problems = (small, replace(small, batch=256), replace(small, epilogue=builder.build()), depthwise)
    plans = [plan for each in problems for plan in planner.candidates(each, gpu)]
    assert {len(plan.launches) for plan in plans} == {1, 2, 3}
    for launches in (plan.launches for plan in plans):
        is_later = [index > 0 for index in range(len(launches))]
        assert ["ptx::allow_next_launch();" in each.source for each in launches] == is_later[::-1]
        assert ["ptx::await_last_launch();" in each.source for each in launches] == is_later
        assert [each.starts_early for each in launches] == [each and gpu == H100 for each in is_later]
