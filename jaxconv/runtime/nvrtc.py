"""Turns kernel source into a cubin."""

import importlib
from functools import cache
from types import ModuleType

OPTIONS = ("-std=c++20", "-default-device")
_ADVICE = "Install jaxconv with the extra that matches JAX's CUDA plugin: jaxconv[cuda13] or jaxconv[cuda12]."


def bindings(name: str) -> ModuleType:
    """A module of cuda.bindings, which only the CUDA extras install."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise RuntimeError(f"jaxconv needs the package cuda-bindings to reach NVRTC. {_ADVICE}") from error


@cache
def version() -> tuple[int, int]:
    nvrtc = bindings("nvrtc")
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise RuntimeError(f"jaxconv cannot load NVRTC. {_ADVICE}") from error
    return major, minor


def compile_cubin(source: str, architecture: str, *more_options: str) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log. NVRTC releases the GIL while it works."""
    major, minor = version()
    nvrtc = bindings("nvrtc")
    options = [option.encode() for option in (f"-arch={architecture}", *OPTIONS, *more_options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"jaxconv.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC {major}.{minor} cannot compile a jaxconv kernel for {architecture}:\n{log}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
