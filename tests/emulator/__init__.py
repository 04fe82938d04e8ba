"""Runs the real kernel sources on the host, from JAX's CPU backend, through the real FFI launcher.

g++ compiles each kernel against ptx.h, and the other files here form a stand-in driver that runs it.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from hashlib import sha256
from pathlib import Path

from jaxconv import _ffi
from jaxconv.kernels.source import ROOT
from jaxconv.runtime import attribute, handlers
from tests import card

HERE = Path(__file__).parent
BUILD = Path(os.environ.get("JAXCONV_EMULATOR_DIR", HERE.parents[1] / "build" / "emulator"))
COMPILE = ("g++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{HERE}")
# Without these flags, all kernels in a process would share the constants of the first struct named Config.
KERNEL_FLAGS = (
    "-O1",
    "-fvisibility=hidden",
    "-fno-gnu-unique",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-Wno-unknown-pragmas",
)
DRIVER_FLAGS = ("-O3", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-Wno-missing-field-initializers", f"-I{ROOT}")


def _build(source, *arguments):
    """The path of a library compiled from `source`, which is kept until it or a header of the emulator changes."""
    headers = "".join(path.read_text() for path in [*sorted(HERE.glob("*.h")), ROOT / "common/parameter.cuh"])
    library = BUILD / f"{sha256(repr((source, headers, arguments)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            draft = Path(folder, "draft.so")
            command = [*COMPILE, *arguments, "-x", "c++", "-", "-o", draft]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr
            draft.replace(library)
    return library


@cache
def driver():
    cuda_h = [f"-isystem{folder}/nvidia/cu13/include" for folder in sys.path if Path(folder, "nvidia").is_dir()]
    source = "".join(f'#line 1 "{path.name}"\n{path.read_text()}' for path in sorted(HERE.glob("*.cc")))
    library = _build(source, *DRIVER_FLAGS, *cuda_h, "-isystem/usr/local/cuda/include")
    loaded = ctypes.CDLL(library, os.RTLD_GLOBAL)
    ctypes.c_int.in_dll(loaded, "emulated_capability").value = card.EMULATED.capability
    return loaded


def _compile_kernel(source):
    sections = re.split(r'^(?=#line 1 ")', source, flags=re.MULTILINE)
    host = "".join('#include "ptx.h"\n' if each.startswith('#line 1 "common/ptx/') else each for each in sections)
    return bytes(_build(host, *KERNEL_FLAGS))


def load(plan):
    card.check(decoded := attribute.decode(plan))
    with ThreadPoolExecutor() as pool:
        libraries = list(pool.map(_compile_kernel, [launch.source for launch in decoded.launches]))
    return handlers.Loaded(str(driver()._name), 13000, decoded, libraries)


@cache
def register():
    """Makes our custom calls run on the CPU platform."""
    handlers.register_bundle(_ffi.streamless_handlers(load), "cpu")
