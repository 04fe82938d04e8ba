"""Compiled programs on the GPU: repeated, in other processes, from threads, in CUDA graphs, and for a long time."""

import gc
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from jaxconv.planner import FAMILIES
from jaxconv.runtime.nvrtc import bindings
from tests import covering
from tests.runtime import programs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", covering.every(2, FAMILIES))
def test_200_repeats_give_the_same_bits(family):
    compiled, (expectation, _) = programs.program(family)
    inputs = jax.device_put(expectation.inputs)
    repeats = [compiled(*inputs) for _ in range(200)]
    expectation.check(repeats[0])
    assert len(set(map(programs.digest, repeats))) == 1


def test_a_second_process_gives_the_same_bits():
    theirs = subprocess.run([sys.executable, "-m", programs.__name__], capture_output=True, text=True, check=True)
    assert theirs.stdout.split() == [programs.run(family) for family in FAMILIES]


def test_threads_compile_and_run_side_by_side():
    def work(index):
        compiled, expectations = programs.program(list(FAMILIES)[index // 2])
        return [(expectation, compiled(*expectation.inputs)) for expectation in expectations * 10]

    with ThreadPoolExecutor(2 * len(FAMILIES)) as threads:
        for outcomes in threads.map(work, range(2 * len(FAMILIES))):
            for expectation, results in outcomes:
                expectation.check(results)


@pytest.mark.parametrize("setting", ["0", "1"])
def test_cuda_graphs_are_used_if_asked_for(setting, tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path]
    printed = subprocess.check_output(command, env=os.environ | {"JAXCONV_CUDA_GRAPHS": setting}, text=True)
    assert [int(count) >= 3 * 6 if setting == "1" else int(count) == 0 for count in printed.split()] == [True] * len(
        FAMILIES
    )


def launches_in_graphs(family, folder):
    compiled, expectations = programs.program(family)
    with jax.profiler.trace(folder):
        # Everything is kept, so each call has operands and results at new addresses.
        kept = [(each, inputs := jax.device_put(each.inputs), compiled(*inputs)) for each in expectations * 4]
        jax.block_until_ready([results for *_, results in kept])
    for expectation, _, results in kept:
        expectation.check(results)
    (path,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    return sum(bool(dict(event.stats).get("cuda_graph_id")) for event in events if f"jaxconv_{family}_" in event.name)


@pytest.mark.alone
def test_memory_does_not_grow_over_10000_calls():
    calls = [(compiled, jax.device_put(each.inputs)) for compiled, (each, _) in map(programs.program, FAMILIES)]

    def memory_after(count):
        for index in range(count):
            compiled, inputs = calls[index % len(calls)]
            jax.block_until_ready(compiled(*inputs))
        gc.collect()
        driver = bindings("driver")
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
        _, free, total = driver.cuMemGetInfo()
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(), total - free

    (host, device), (host_later, device_later) = memory_after(500), memory_after(10_000)
    print(f"host {host_later - host:+} bytes, device {device_later - device:+} bytes")
    assert host_later - host < 2**20
    assert device_later <= device


if __name__ == "__main__":
    print(*(launches_in_graphs(family, Path(sys.argv[1], family)) for family in FAMILIES))
