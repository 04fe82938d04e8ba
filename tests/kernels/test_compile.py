"""The kernels that the planner picks for real layers compile under NVRTC with no warning and no spill.

scripts/check-package also runs this with the oldest NVRTC that we support.
"""

import re
from dataclasses import replace

import jax
import pytest

from benchmarks import jobs, workloads
from jaxconv.builder import Builder
from jaxconv.epilogue import Border, Varies
from jaxconv.gpu import H100, TARGETS
from jaxconv.planner import FAMILIES, cheapest
from jaxconv.problem import Pass
from jaxconv.runtime import compiler, nvrtc
from jaxconv.tuning_v1 import Activation, Flags
from tests import covering
from tests.epilogues import drawn, fused, random_epilogue
from tests.harness import offered
from tests.kernels.test_prologues import case_of, with_every_operand
from tests.layers import showcase

WORKLOADS = {each.name: each for each in workloads.read()}
# The other targets share all their sources, so each takes one layer of every few.
CASES = [(name, "sm_90a") for name in WORKLOADS]
CASES += [(name, target) for i, target in enumerate(TARGETS) if target != "sm_90a" for name in [*WORKLOADS][i::7]]


def check_compiles(plan, target, most_spilled=0):
    uncached = ["--no-cache"] * (nvrtc.version() >= (12, 9))  # A kernel from NVRTC's cache has no log.
    for launch in plan.launches:
        _, log = nvrtc.compile_cubin(launch.source, target, "--ptxas-options=-v", *uncached)
        (stack_bytes,) = re.findall(r"(\d+) bytes stack frame", log)
        assert int(stack_bytes) <= most_spilled, f"{launch.name} {plan.tile}: {log}"
        assert not re.search("warning|Performance Loss", log), f"{launch.name} {plan.tile}: {log}"


@pytest.mark.parametrize(("name", "target", "kind"), covering.every(23, [(*c, kind) for c in CASES for kind in Pass]))
def test_no_spills(name, target, kind):
    check_compiles(cheapest(WORKLOADS[name].problem(kind), TARGETS[target]), target)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "workload",
    covering.cases(workloads.read("cliffs"), lambda _, each: each.name in ("pointwise_512", "resnet_28_int8")),
    ids=lambda workload: workload.name,
)
def test_awkward_layers_spill_little(workload, target):
    with jax.enable_x64(workload.dtype == "float64"):
        problems = [*map(workload.problem, workload.passes)]
    for problem in problems:
        check_compiles(cheapest(problem, TARGETS[target]), target, 128)


@pytest.mark.parametrize(("name", "target"), covering.every(20, CASES[::4]))
def test_epilogues_spill_little(name, target):
    """Beside the largest tiles an epilogue may spill a few registers, which costs less than a smaller tile."""
    problem = WORKLOADS[name].problem(Pass.FORWARD)
    for layer in (Flags(statistics=True), Flags("float32", problem.dtype, Activation.GELU, keeps_sum=True)):
        epilogue = layer.epilogue(problem.out_dtype)
        check_compiles(cheapest(replace(problem, epilogue=epilogue), TARGETS[target]), target, 128)


@pytest.mark.parametrize("job", covering.every(13, jobs.problems()))
def test_the_jobs_of_a_training_step_spill_little(job):
    check_compiles(cheapest(jobs.problems()[job], H100), "sm_90a", 128)


def test_many_operands_of_channels_spill_nothing():
    """As where the norms of a block and of its shortcut meet."""
    builder = Builder()
    values = [builder.sum, builder.operand("bfloat16", Varies.ALL)]
    channels = [[builder.operand("float32", Varies.CHANNEL) for _ in range(3)] for _ in values]
    first, second = ((value - a) * b + c for value, (a, b, c) in zip(values, channels, strict=True))
    builder.store(first + second, "bfloat16")
    problem = replace(WORKLOADS["resnet50_7_expand"].problem(Pass.FORWARD), epilogue=builder.build())
    family = FAMILIES["im2col"]
    layouts = (each for each in family.layouts(problem, H100) if not each.tiling.warpgroups.swapped)
    unswapped = family.plan(problem, H100, min(layouts, key=family.cost_us).tiling)
    for plan in {unswapped, *family.candidates(problem, H100)}:
        check_compiles(plan, "sm_90a", 64)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_compiles_with_a_random_epilogue(family):
    """NVRTC takes fewer expressions for constants than g++ does."""
    case, epilogue = showcase(family), random_epilogue(11, "bfloat16", operands=3, sinks=4)
    inputs, _ = drawn(case, Pass.FORWARD, epilogue, "bfloat16")
    (plans,) = offered(fused(case, Pass.FORWARD, epilogue, "bfloat16"), inputs, family=family, sms=1).values()
    check_compiles(plans[0], "sm_90a", 512)


@pytest.mark.parametrize("kind", [Pass.FORWARD, Pass.BACKWARD_WEIGHT])
@pytest.mark.parametrize("family", [name for name, each in FAMILIES.items() if each.takes_prologues])
def test_each_family_compiles_with_prologues(family, kind):
    case, prologues = showcase(family), tuple(map(with_every_operand, kind.operands.strip("w")))
    inputs, _ = case_of(case, kind, prologues, "bfloat16")
    (plans,) = offered(fused(case, kind, None, "bfloat16", prologues), inputs, family=family, sms=1).values()
    check_compiles(plans[0], "sm_90a", 512)


@pytest.mark.parametrize(("name", "family"), [("resnet50_7_expand", "mma"), ("regnet_28_w24_s2", "thin")])
def test_exact_float32_on_mma_sync_spills_nothing(name, family):
    for kind in Pass:
        problem = replace(WORKLOADS[name].problem(kind), dtype="float32", out_dtype="float32", exact=True)
        check_compiles(FAMILIES[family].candidates(problem, TARGETS["sm_80"])[0], "sm_80")


def test_the_tf32_weight_gradient_compiles():
    plan = cheapest(WORKLOADS["pde_unet_tf32"].problem(Pass.BACKWARD_WEIGHT), H100)
    assert plan.tiling.transposes
    check_compiles(plan, "sm_90a")


@pytest.mark.parametrize("name", ["resnet50_7_expand", "convnext_56_k7"])
def test_a_border_compiles(name):
    problem = WORKLOADS[name].problem(Pass.BACKWARD_DATA)
    epilogue = problem.finish.with_borders([Border(0, 2, 1), Border(1, 0, 1)], "float32")
    check_compiles(cheapest(replace(problem, epilogue=epilogue), H100), "sm_90a", 128)


def test_a_kernel_can_be_dumped_with_its_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCONV_DUMP_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_cubins", {})
    launch = cheapest(WORKLOADS["resnet50_7_expand"].problem(Pass.FORWARD), H100).launches[0]
    cubin = compiler.submit(launch.source, "sm_90a").result()
    (source,) = tmp_path.glob(f"{launch.name}-*.cu")
    assert source.with_suffix(".cubin").read_bytes() == cubin
    assert b".debug_line" in cubin
    assert b"pipeline.cuh" in cubin
    lines = source.read_text().splitlines()
    assert lines[lines.index("struct Config {") - 2] == f'#line {lines.index("struct Config {")} "{source}"'
