"""The kernels that the planner picks for real layers compile under NVRTC with no warning and no spill."""

import re
from dataclasses import replace

import pytest

from benchmarks import workloads
from jaxconv.gpu import TARGETS
from jaxconv.planner import cheapest
from jaxconv.problem import Activation, Epilogue, Pass
from jaxconv.runtime import nvrtc

WORKLOADS = workloads.read()
# The other targets share all their sources, so each takes one layer of every few.
CASES = [(workload, "sm_90a") for workload in WORKLOADS]
CASES += [(workload, target) for i, target in enumerate(TARGETS) if target != "sm_90a" for workload in WORKLOADS[i::7]]


def check_compiles(plan, target, most_spilled=0):
    for launch in plan.launches:
        _, log = nvrtc.compile_cubin(launch.source, target, "--ptxas-options=-v", "--no-cache")
        (stack_bytes,) = re.findall(r"(\d+) bytes stack frame", log)
        assert int(stack_bytes) <= most_spilled, f"{launch.name} {plan.tile}: {log}"
        assert not re.search("warning|Performance Loss", log), f"{launch.name} {plan.tile}: {log}"


@pytest.mark.parametrize(("workload", "target"), CASES, ids=[f"{each.name}-{target}" for each, target in CASES])
def test_no_spills(workload, target):
    for problem in map(workload.problem, Pass):
        check_compiles(cheapest(problem, TARGETS[target]), target)


@pytest.mark.parametrize(
    ("workload", "target"), CASES[::4], ids=[f"{each.name}-{target}" for each, target in CASES[::4]]
)
def test_epilogues_spill_little(workload, target):
    """Beside the largest tiles an epilogue may spill a few registers, which costs less than a smaller tile."""
    for epilogue in (Epilogue(statistics=True), Epilogue("float32", workload.dtype, Activation.GELU, keeps_sum=True)):
        check_compiles(
            cheapest(replace(workload.problem(Pass.FORWARD), epilogue=epilogue), TARGETS[target]), target, 128
        )
