"""A program runs in a new process, from jax.export or from JAX's persistent cache, with our own cache empty."""

import lzma
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxconv
from jaxconv.problem import Pass
from jaxconv.runtime import attribute, handlers, nvrtc
from tests import emulator
from tests.fusion import EVERYTHING, FusedExpectation, Fusion, with_gradients
from tests.harness import Expectation, Pick, draw, layer, running_on

CASE = layer(3, (13, 11), 64, 64, (3, 3))
INPUTS = EVERYTHING.draw(CASE, "bfloat16", integers=False)
CHECKS = [jax.export.DisabledSafetyCheck.custom_call(f"jaxconv_{kind}") for kind in Pass]


def step():
    return jax.jit(with_gradients(EVERYTHING.function(CASE)))


def check(results):
    expectation = FusedExpectation(CASE, EVERYTHING, *INPUTS, integers=False)
    expectation.check(results[0])
    expectation.check_gradients(results[1])


def in_a_new_process(action, backend, folder, cache):
    """Returns what it printed, and how many kernels it compiled."""
    variables = {"JAXCONV_CACHE_DIR": str(folder / cache)} | ({"JAX_PLATFORMS": "cpu"} if backend == "emulated" else {})
    command = [sys.executable, "-m", __name__, action, backend, folder]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.split(), len(list((folder / cache).glob("*.cubin")))


def test_an_exported_program(backend, tmp_path):
    with running_on(backend, Pick()):
        exported = jax.export.export(step(), platforms=["cuda" if backend == "gpu" else "cpu"], disabled_checks=CHECKS)(
            *INPUTS
        )
    assert exported.mlir_module().count("@jaxconv_") == 3
    (tmp_path / "program").write_bytes(exported.serialize())
    printed, compiled = in_a_new_process("load", backend, tmp_path, "empty")
    assert printed == ["right"]
    assert compiled >= 3 or backend == "emulated"


def test_jaxs_persistent_cache(backend, tmp_path):
    assert in_a_new_process("compile", backend, tmp_path, "first")[0] == ["right"]
    printed, compiled = in_a_new_process("compile", backend, tmp_path, "empty")
    assert printed == ["hit", "right"]
    assert compiled >= 3 or backend == "emulated"


def stored_plan(name="plan_v1"):
    return lzma.decompress(Path(__file__).with_name(f"{name}.json.xz").read_bytes()).decode()


def test_a_plan_of_version_1_still_compiles():
    loaded = handlers.load(stored_plan())
    assert loaded.least_driver_version == 1000 * nvrtc.version()[0]
    pairs = zip(loaded.plan.launches, loaded.cubins, strict=True)
    assert [launch.name.encode() in cubin for launch, cubin in pairs] == [True, True]


def test_version_4_holds_the_same_plan_in_half_the_text():
    old, new = (stored_plan(f"fused_plan_v{version}") for version in (3, 4))
    assert attribute.decode(new) == (plan := attribute.decode(old)) == attribute.decode(attribute.encode(*plan))
    assert 2 * len(new) < len(old)


@pytest.mark.gpu
@pytest.mark.instructions(90)
def test_a_plan_of_version_1_still_runs():
    """It is CASE's weight gradient, with tensor maps and a split sum."""
    jaxconv.register()
    x, _, y = inputs = draw(CASE, "bfloat16", integers=True)
    results = jax.ShapeDtypeStruct((1, *CASE.rhs_shape), "bfloat16"), jax.ShapeDtypeStruct((1, 2**20), np.uint8)
    gradient, _ = jax.ffi.ffi_call("jaxconv_backward_weight", results)(x[None], y[None], plan=stored_plan())
    Expectation(CASE, inputs).check({Pass.BACKWARD_WEIGHT: gradient[0]})


@pytest.mark.gpu
@pytest.mark.instructions(90)
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_stored_fused_plan_still_runs(version):
    """It is CASE's forward pass with everything, and with the activation's argument as a further result."""
    jaxconv.register()
    fusion, wide = Fusion("float32", "bfloat16", "gelu", statistics=True), jax.ShapeDtypeStruct((1, 2, 64), "float32")
    inputs, y = fusion.draw(CASE, "bfloat16", integers=True), jax.ShapeDtypeStruct((1, *CASE.out_shape), "bfloat16")
    call = jax.ffi.ffi_call("jaxconv_forward", (y, jax.ShapeDtypeStruct((1, 2**20), np.uint8), y, wide))
    result, _, _, moments = call(*(each[None] for each in inputs[0]), plan=stored_plan(f"fused_plan_v{version}"))
    FusedExpectation(CASE, fusion, *inputs, integers=True).check((result[0], *moments[0]))


if __name__ == "__main__":
    action, backend, folder = sys.argv[1:]
    if action == "load":
        jaxconv.register() if backend == "gpu" else emulator.register()
        check(jax.export.deserialize(bytearray(Path(folder, "program").read_bytes())).call(*INPUTS))
    else:
        jax.config.update("jax_compilation_cache_dir", f"{folder}/jax")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
        with running_on(backend, Pick()):
            check(step()(*INPUTS))
    print("right")
