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

from jaxconv.builder import Builder
from jaxconv.epilogue import Action, Varies
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from jaxconv.runtime.nvrtc import bindings
from tests import card, covering
from tests.epilogues import fused
from tests.harness import every_candidate, layer
from tests.runtime import programs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", covering.every(2, FAMILIES))
def test_200_repeats_give_the_same_bits(family):
    compiled, (expectation, _) = programs.program(family)
    inputs = jax.device_put(expectation.inputs)
    repeats = [compiled(*inputs) for _ in range(200)]
    expectation.check(repeats[0])
    assert len(set(map(programs.digest, repeats))) == 1


@pytest.mark.instructions(90)
def test_an_operand_is_read_before_tma_overwrites_it():
    """The store does not need the operand, so nothing else makes the kernel wait for its loads."""
    builder, case = Builder(), layer(128, (14, 14), 480, 112, (1, 1))
    image, scale = builder.operand("float32", Varies.ALL), builder.operand("float32", Varies.EXAMPLE_CHANNEL)
    builder.store(builder.sum * scale, "float32")
    builder.reduce(Action.SUM, builder.sum * image, per_example=True)
    builder.multiply_by_source(image * scale, "float32", case.rhs_shape)
    run = fused(case, Pass.BACKWARD_DATA, builder.build(), "float32")
    shapes = case.out_shape, case.rhs_shape, case.lhs_shape, (128, 480)
    inputs = [jax.random.randint(jax.random.key(0), shape, -2, 3).astype("float32") for shape in shapes]
    program, _ = every_candidate("gpu", run, inputs, sms=None, among=None)
    outcomes = [results[1:] for _ in range(20) for results in program(*inputs)]
    assert len({b"".join(each.tobytes() for each in results) for results in outcomes}) == 1


def test_a_second_process_gives_the_same_bits():
    theirs = subprocess.run([sys.executable, "-m", programs.__name__], capture_output=True, text=True, check=True)
    assert theirs.stdout.split() == [programs.run(family) for family in card.families("gpu")]


def test_threads_compile_and_run_side_by_side():
    def work(family):
        compiled, expectations = programs.program(family)
        return [(expectation, compiled(*expectation.inputs)) for expectation in expectations * 10]

    with ThreadPoolExecutor(2 * len(FAMILIES)) as threads:
        for outcomes in threads.map(work, sorted(2 * card.families("gpu"))):
            for expectation, results in outcomes:
                expectation.check(results)


@pytest.mark.alone
def test_memory_does_not_grow_over_10000_calls():
    """The calls are in CUDA graphs. Some results are held for a while, so the buffers move and XLA records again."""
    held, calls = (
        deque(maxlen=37),
        [
            (compiled, jax.device_put(each.inputs))
            for compiled, (each, _) in map(programs.program, card.families("gpu"))
        ],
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
