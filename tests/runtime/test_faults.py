"""A machine or a program that cannot work gives a Python error that says what to do."""

import ctypes
import sys
from contextlib import contextmanager

import jax
import pytest

import jaxconv
from jaxconv.ops import custom_call
from jaxconv.runtime import attribute, compiler, handlers, nvrtc
from tests import card, emulator
from tests.harness import Expectation, Pick, draw, layer, passes, poison_launch, running_on

CASE = layer(1, (5,), 3, 2, (2,))
INPUTS = draw(CASE, "float32", integers=True)


def run(backend):
    with running_on(backend, Pick()):
        return jax.block_until_ready(jax.jit(passes(CASE))(*INPUTS))


@contextmanager
def emulated(setting, value):
    variable = ctypes.c_int.in_dll(emulator.driver(), f"emulated_{setting}")
    usual, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = usual


@pytest.mark.emulated
def test_an_old_driver():
    with emulated("driver_version", 12040), pytest.raises(Exception, match=r"CUDA 12\.4.*Update the driver"):
        run("emulated")
    Expectation(CASE, INPUTS).check(run("emulated"))


@pytest.mark.emulated
def test_a_program_for_another_gpu():
    with (
        emulated("capability", 70),
        pytest.raises(Exception, match=rf"for sm_{card.EMULATED.capability}, but the GPU is sm_70\. Lower it again"),
    ):
        run("emulated")


@pytest.mark.gpu
def test_a_program_for_another_gpu_on_hardware():
    other = "sm_86" if (own := card.of("gpu").capability) == 80 else "sm_80"
    with jaxconv.options(target=other), pytest.raises(Exception, match=f"for {other}, but the GPU is sm_{own}"):
        jax.block_until_ready(jax.jit(passes(CASE))(*INPUTS))


def test_attributes_of_an_unknown_version(backend, monkeypatch):
    encode = attribute.encode
    monkeypatch.setattr(attribute, "encode", lambda *a: encode(*a).replace('"version": 4', '"version": 99'))
    with pytest.raises(Exception, match=r"version 99.*Upgrade jaxconv"):
        run(backend)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda x: x[:, 1:], "operand 0 has 12 elements of float32, but the call's plan is for 15 elements of float32"),
        (lambda x: x.astype("float16"), "operand 0 has 15 elements of float16, but .* of float32"),
        (lambda x: x.astype("int16"), "operand 0 has 15 elements of another type"),
    ],
)
def test_a_buffer_that_is_not_the_plans(backend, monkeypatch, changed, message):
    bind = custom_call.CALL.bind
    monkeypatch.setattr(custom_call.CALL, "bind", lambda x, *rest, **given: bind(changed(x), *rest, **given))
    with running_on(backend, Pick()), pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(passes(CASE, kinds=["forward"]))(*INPUTS))


@pytest.fixture(params=["bindings", "library"])
def no_nvrtc(request, monkeypatch):
    def not_found():
        raise RuntimeError("Failure finding libnvrtc.so")

    jax.devices()
    if request.param == "bindings":
        monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    else:
        monkeypatch.setattr(nvrtc.bindings("nvrtc"), "nvrtcVersion", not_found)
    monkeypatch.setattr(compiler, "_cubins", {})
    nvrtc.version.cache_clear()


@pytest.mark.usefixtures("no_nvrtc")
def test_nvrtc_missing(backend, monkeypatch):
    emulator.register()
    monkeypatch.setattr(emulator, "_compile_kernel", lambda source: compiler.submit(source, "sm_90a").result())
    with pytest.raises(Exception, match=r'NVRTC\. Install jaxconv with the extra .*"jaxconv\[cuda13\]"'):
        run(backend)


@pytest.mark.usefixtures("no_nvrtc")
def test_the_extra_that_is_named_is_the_plugins(monkeypatch):
    monkeypatch.setattr(nvrtc, "find_spec", lambda name: name == "jax_cuda12_plugin")
    with pytest.raises(RuntimeError, match=r'pip install "jaxconv\[cuda12\]"'):
        nvrtc.version()


def test_a_compile_error_carries_the_log():
    with pytest.raises(RuntimeError, match=r"(?s)cannot compile.*for sm_90a.*error"):
        handlers.load(attribute.encode((poison_launch(1),), 90).replace("struct Config", "strict Config"))


def test_a_bad_setting_for_graphs(monkeypatch):
    monkeypatch.setenv("JAXCONV_CUDA_GRAPHS", "yes")
    with pytest.raises(ValueError, match="JAXCONV_CUDA_GRAPHS must be 0, 1 or unset, got 'yes'"):
        handlers.recorded_targets()
