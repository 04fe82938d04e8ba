"""Registers the FFI handlers, and answers them when XLA instantiates a call."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax

from jaxconv.gpu import architecture
from jaxconv.problem import Pass
from jaxconv.runtime import attribute, compiler, nvrtc

HAS_EXTENSION = find_spec("jaxconv._ffi") is not None

_lock = threading.Lock()


class Loaded(NamedTuple):
    """What ffi/module.cc reads. `driver` names a shared library, and there is one cubin for each launch."""

    driver: str
    least_driver_version: int
    plan: attribute.Decoded
    cubins: Sequence[bytes]


def target_name(kind: Pass, *, is_brief: bool) -> str:
    return f"jaxconv_{kind}{'_brief' * is_brief}"


TARGETS = [target_name(kind, is_brief=each) for kind in Pass for each in (False, True)]


def load(plan: str) -> Loaded:
    decoded = attribute.decode(plan)
    futures = [compiler.submit(launch.source, architecture(decoded.capability)) for launch in decoded.launches]
    # A cubin runs on any driver of its compiler's major version.
    return Loaded("libcuda.so.1", 1000 * nvrtc.version()[0], decoded, [f.result() for f in futures])


def register_bundle(bundle: tuple[Any, dict[str, Any], dict[str, Any]], platform: str) -> None:
    # Registrations made before the backends start are replayed with the types last, which stops a backend starting.
    jax.devices()
    (state, plain, recordable), recorded = bundle, recorded_targets()
    jax.ffi.register_ffi_type(f"jaxconv_program_{platform}", state, platform=platform)
    for name in TARGETS:
        jax.ffi.register_ffi_target(name, recordable if name in recorded else plain, platform=platform)


def recorded_targets() -> Sequence[str]:
    """The calls that XLA may record in its CUDA graphs. It decides by the name alone, which is why there are two."""
    choices = {"": [target_name(kind, is_brief=True) for kind in Pass], "0": [], "1": TARGETS}
    if (value := os.environ.get("JAXCONV_CUDA_GRAPHS", "")) not in choices:
        raise ValueError(f"JAXCONV_CUDA_GRAPHS must be 0, 1 or unset, got {value!r}")
    return choices[value]


def register() -> None:
    """Makes jaxconv's custom calls known to XLA. Call it before running a program that `jax.export` has loaded.

    Tracing and lowering a convolution calls it too. Importing jaxconv does not, because it starts JAX's backends.
    """
    if HAS_EXTENSION:
        with _lock:
            _register_once()


@cache
def _register_once() -> None:
    from jaxconv import _ffi

    register_bundle(_ffi.handlers(load), "CUDA")
    for name in TARGETS:
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
