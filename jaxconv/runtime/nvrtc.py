"""Turns kernel source into a cubin. It imports nothing of ours, because helpers.py also runs it as a script."""

import ctypes
import importlib
from functools import cache
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

OPTIONS = ("-std=c++20", "-default-device")


def _advice() -> str:
    extra = "cuda12" if find_spec("jax_cuda12_plugin") and not find_spec("jax_cuda13_plugin") else "cuda13"
    return f'Install jaxconv with the extra that matches JAX\'s CUDA plugin: pip install "jaxconv[{extra}]"'


def bindings(name: str) -> ModuleType:
    """A module of cuda.bindings, which only the CUDA extras install."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise RuntimeError(f"jaxconv needs the package cuda-bindings to reach NVRTC. {_advice()}") from error


@cache
def version() -> tuple[int, int]:
    nvrtc = bindings("nvrtc")
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise RuntimeError(f"jaxconv cannot load NVRTC. {_advice()}") from error
    # NVRTC 13.0 cannot find its own second library if another package, such as JAX's CUDA plugin, has loaded it.
    library = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
    for builtins in Path(library).parent.glob(f"libnvrtc-builtins.so.{major}.{minor}"):
        ctypes.CDLL(str(builtins))
    return major, minor


def known_capabilities() -> list[int]:
    version()
    return bindings("nvrtc").nvrtcGetSupportedArchs()[1]


def nearest(architecture: str) -> str:
    """A GPU newer than NVRTC gets PTX for the last one before it, which its driver then compiles."""
    capability = int(architecture.removeprefix("sm_").removesuffix("a"))
    known = max(each for each in known_capabilities() if each <= capability)
    return architecture if known == capability else f"compute_{known}"


def compile_cubin(source: str, architecture: str, *more_options: str) -> tuple[bytes, str]:
    """Returns the cubin, or PTX for a virtual architecture, and the compiler's log. NVRTC releases the GIL."""
    major, minor = version()
    nvrtc = bindings("nvrtc")
    options = [option.encode() for option in (f"-arch={architecture}", *OPTIONS, *more_options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"jaxconv.cu", 0, [], [])

    def get(part: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = get("ProgramLog").decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC {major}.{minor} cannot compile a jaxconv kernel for {architecture}:\n{log}")
        return get("PTX" if architecture.startswith("compute_") else "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


if __name__ == "__main__":
    line = Connection(0)
    while (request := line.recv())[0] == version():  # The asking process may have loaded another NVRTC.
        line.send_bytes(compile_cubin(*request[1:])[0])
