"""The card that a backend's tests are for: the GPU that is present, or in the emulator an H100.

With TEST_CARD=sm_86, both stand in for that card, in every process of the tests. With TEST_CARD_GIB=8, the GPU's
other memory is taken before the tests start.
"""

import os
from functools import cache
from unittest import mock

import pytest

from benchmarks import held
from jaxconv.gpu import named_gpu
from jaxconv.planner import FAMILIES
from jaxconv.runtime import attribute, device, handlers
from jaxconv.runtime.nvrtc import bindings

NAMED, GIB = os.environ.get("TEST_CARD"), os.environ.get("TEST_CARD_GIB")
EMULATED = named_gpu(NAMED or "sm_90a")
_HOPPERS = ("im2col", "halo", "stacked")


def of(backend):
    return device.present_gpu() if backend in ("gpu", "cuda") else EMULATED


def target(backend):
    return of(backend).architecture


def is_hopper(backend):
    return of(backend).capability == 90


def families(backend):
    """Those that take bfloat16 there."""
    if of(backend).capability < 80:
        return ["depthwise", "simt"]
    return [each for each in FAMILIES if is_hopper(backend) or each not in _HOPPERS]


def require(backend, capability):
    """Hopper's own instructions are on no later card."""
    own = of(backend).capability
    if own < capability or capability == 90 != own:
        pytest.skip(f"{target(backend)} lacks instructions of sm_{capability}")


def require_memory(nbytes):
    """Half of the GPU is for the tests in other processes."""
    if 2 * nbytes > memory_bytes():
        pytest.skip(f"it takes {nbytes / 2**30:.0f} GiB, which is over half of the GPU's memory")


@cache
def memory_bytes():
    driver = bindings("driver")
    return int(GIB) << 30 if GIB else driver.cuDeviceTotalMem(driver.cuDeviceGet(0)[1])[1]


def take_other_memory():
    driver = bindings("driver")
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
    assert not driver.cuMemAlloc(driver.cuMemGetInfo()[1] - memory_bytes())[0].value


def check(plan):
    """The emulator and an H100 would run more than the named card does."""
    for launch in plan.launches * bool(NAMED):
        assert launch.shared_bytes <= EMULATED.shared_bytes
        assert EMULATED.capability == 90 or "ptx/tma.cuh" not in launch.source, f"{launch.name} needs Hopper"


def _stand_in():
    held.hold(NAMED)
    load = handlers.load

    def loaded(plan):
        if (decoded := attribute.decode(plan)).capability != EMULATED.capability:
            raise RuntimeError(f"this program was compiled for sm_{decoded.capability}, but the GPU is {NAMED}")
        check(decoded)
        return load(plan)

    mock.patch.object(handlers, "load", loaded).start()


if NAMED and device.present_gpu():
    _stand_in()
