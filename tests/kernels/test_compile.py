"""The kernels that the planner picks for real layers compile under NVRTC with no warning and no spill."""

import re

import jax
import pytest

import jaxconv
from benchmarks import workloads
from jaxconv.api import options
from jaxconv.gpu import TARGETS
from jaxconv.planner import cheapest
from jaxconv.problem import Pass
from jaxconv.runtime import nvrtc

WORKLOADS = workloads.read()
# The other targets share all their sources, so each takes one layer of every few.
CASES = [(workload, "sm_90a") for workload in WORKLOADS]
CASES += [(workload, target) for i, target in enumerate(TARGETS) if target != "sm_90a" for workload in WORKLOADS[i::7]]


@pytest.mark.parametrize(("workload", "target"), CASES, ids=[f"{each.name}-{target}" for each, target in CASES])
def test_no_spills(workload, target):
    plans = []

    def choose(problem, _):
        plans.append(cheapest(problem, TARGETS[target]))
        return plans[-1]

    with options.changed(choose=choose, strict=True), jax.default_device(jax.devices("cpu")[0]):
        for kind in Pass:
            function = workload.function(kind, jaxconv.conv_general_dilated)
            jaxconv.explain(function, *map(workload.abstract, kind.operands))
    assert len(plans) == 3
    for plan in plans:
        for launch in plan.launches:
            _, log = nvrtc.compile_cubin(launch.source, target, "--ptxas-options=-v", "--no-cache")
            found = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
            assert found == [("0", "0")], f"{launch.name} {plan.tile}: {log}"
            assert not re.search("warning|Performance Loss", log), f"{launch.name} {plan.tile}: {log}"
