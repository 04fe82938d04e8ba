"""Finds out which GPU a program is for."""

from functools import cache

import jax

from jaxconv.gpu import H100, Gpu, named_gpu
from jaxconv.runtime.nvrtc import bindings


@cache
def present_gpu() -> Gpu | None:
    """JAX's first local CUDA device, if it has one."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    driver = bindings("driver")
    _, handle = driver.cuDeviceGet(device.local_hardware_id)
    major, minor, sms, shared_bytes = (
        driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)[1]
        for name in (
            "COMPUTE_CAPABILITY_MAJOR",
            "COMPUTE_CAPABILITY_MINOR",
            "MULTIPROCESSOR_COUNT",
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        )
    )
    return Gpu(10 * major + minor, sms, shared_bytes)


def target_gpu(target: str | None) -> Gpu:
    """The GPU that is present, unless `target` names another architecture. With neither, an H100."""
    present = present_gpu()
    if present is not None and target in (None, present.architecture):
        return present
    return H100 if target is None else named_gpu(target)


def needed_gpu(function: str, target: str | None) -> Gpu:
    """The present one, for a function of ours that runs programs on it."""
    if (gpu := present_gpu()) is None:
        raise RuntimeError(f"{function} needs an NVIDIA GPU, and JAX finds none. Run `python -m jaxconv` to see why.")
    if target not in (None, gpu.architecture):
        raise ValueError(f"the option target must be this GPU's, {gpu.architecture}, for {function}, got {target!r}")
    return gpu
