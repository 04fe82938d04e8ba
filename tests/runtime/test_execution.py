"""Compiled programs on the GPU: repeated, in other processes, from threads, and for a long time."""

import gc
import resource
import subprocess
import sys
from collections import deque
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


@pytest.mark.alone
def test_memory_does_not_grow_over_10000_calls():
    """The calls are in CUDA graphs. Some results are held for a while, so the buffers move and XLA records again."""
    held, calls = (
        deque(maxlen=37),
        [(compiled, jax.device_put(each.inputs)) for compiled, (each, _) in map(programs.program, FAMILIES)],
    )

    def memory_after(count):
        for index in range(count):
            compiled, inputs = calls[index % len(calls)]
            held.append(jax.block_until_ready(compiled(*inputs)))
        held.clear()
        gc.collect()
        driver = bindings("driver")
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
        _, free, total = driver.cuMemGetInfo()
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(), total - free

    (host, device), (host_later, device_later) = memory_after(500), memory_after(10_000)
    print(f"host {host_later - host:+} bytes, device {device_later - device:+} bytes")
    assert host_later - host < 2**20
    assert device_later <= device
