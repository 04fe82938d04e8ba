"""compute-sanitizer over the candidate plans of some layers that between them reach every family."""

import os
import re
import signal
import subprocess
import sys
from itertools import product

import pytest

from benchmarks.jobs import masked_gradient
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from jaxconv.runtime import compiler
from jaxconv.runtime.helpers import Helpers
from tests import card, covering
from tests.epilogues import check_epilogue
from tests.fuser.test_loops import check_on_the_kernels
from tests.fusion import EVERYTHING, check_fusion
from tests.harness import check_layer
from tests.kernels import test_sweep
from tests.kernels.test_prologues import check_prologues, with_every_operand
from tests.kernels.test_stacks import check_family
from tests.layers import LAYERS, showcase

OTHERS = [("loop", "memcheck"), ("sweeps", "memcheck"), ("sweeps", "racecheck")]
OTHERS += covering.every(4, [(f"{family} on stacks", "memcheck") for family in FAMILIES])
MORE = ["strided", "instances", "tf32", "exact_f32", "odd_channels"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("subject", "tool"),
    [*covering.every(7, product([*FAMILIES, *MORE], ["memcheck", "racecheck", "synccheck"])), *OTHERS],
)
def test_sanitizer(tool, subject):
    if (family := subject.split()[0]) in FAMILIES and family not in card.families("gpu"):
        pytest.skip(f"{card.target('gpu')} lacks what {family} needs")
    # XLA probes the driver with calls that may fail, so errors of the API are no findings.
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    command += ["--target-processes", "application-only"]
    command += [
        "--kernel-name",
        "kns=jaxconv_",
        sys.executable,
        "-m",
        __name__,
        subject,
        *["all"] * covering.EXHAUSTIVE,
    ]
    # The tool itself now and then dies as it ends, before its summary. A crash of the program is no such case: the tool
    # reports that, and returns a positive code.
    for _ in range(3):
        done = subprocess.run(command, capture_output=True, text=True, timeout=3600)
        if done.returncode != -signal.SIGSEGV or re.search("^=+ (?!COMPUTE-SANITIZER)", done.stdout, re.MULTILINE):
            break
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-3000:]
    assert "plans ran" in done.stdout
    assert "SUMMARY: 0 " in done.stdout, done.stdout[:3000]


def run_plans(subject):
    case, settings = LAYERS[subject] if subject in MORE else (showcase(subject), {"family": subject})
    if subject in FAMILIES:
        check_fusion("gpu", case, EVERYTHING, **settings)
        check_epilogue("gpu", case, Pass.BACKWARD_DATA, masked_gradient("bfloat16"), **settings)
        for kind in (Pass.FORWARD, Pass.BACKWARD_WEIGHT) * FAMILIES[subject].takes_prologues:
            check_prologues("gpu", case, kind, tuple(map(with_every_operand, kind.operands.strip("w"))), **settings)
    assert check_layer("gpu", case, **settings)


def run_loop(backend):
    """A whole step has calls that start at the first slice and end at the last, in stacks that nothing filled."""
    check_on_the_kernels(backend)


def run_sweeps(backend):
    for seed in range(3):
        test_sweep.test_sums_over_channels(backend, seed)
        test_sweep.test_maps_and_joints(backend, seed)
        test_sweep.test_pooling_and_its_gradient(backend, seed)
        test_sweep.test_a_store_with_padding(backend, seed)


if __name__ == "__main__":
    covering.EXHAUSTIVE = "all" in sys.argv
    # The tool crashes if a process under it is killed, as a helper is that is slow to end on a busy machine.
    compiler._helpers = Helpers(here=os.cpu_count())
    if sys.argv[1].endswith(" on stacks"):
        check_family("gpu", sys.argv[1].split()[0])
    else:
        other = {"loop": run_loop, "sweeps": run_sweeps}.get(sys.argv[1])
        other("gpu") if other else run_plans(sys.argv[1])
    print("plans ran")
