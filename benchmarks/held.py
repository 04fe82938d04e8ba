"""Makes the present GPU stand in for an older card, in one process of the benchmarks or of the tests.

It keeps its own SMs and rates. Plans are made for the other card's instructions and shared memory, and the kernels are
compiled as if for that card. Each block then reserves the same share of an SM's shared memory as it would there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jaxconv
from jaxconv.gpu import TARGETS, Gpu
from jaxconv.runtime import compiler, device, handlers

CARDS = ("sm_80", "sm_89")  # Those whose steps are published.
_RESERVED = 1024  # The shared memory that each block costs besides its own.


def stand_in(real: Gpu, target: str) -> Gpu:
    """Lets plans for the target run from now on. Call it before anything is traced."""
    held, load, compiled = real.held_to(TARGETS[target]), handlers.load, compiler.compiled
    if held.capability > real.capability or held.shared_bytes > real.shared_bytes:
        raise SystemExit(f"--limits must name a card that {real.architecture} has all of, got {target}")
    share = (real.shared_bytes + _RESERVED) / (held.shared_bytes + _RESERVED)
    start = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {held.capability // 10:d}00\n"  # Kernels ask for no more.

    def loaded(plan: str) -> handlers.Loaded:
        if (found := load(plan)).plan.capability != held.capability:
            return found
        launches = tuple(
            replace(each, shared_bytes=int((each.shared_bytes + _RESERVED) * share) - _RESERVED)
            for each in found.plan.launches
        )
        # The launcher reserves shared memory once for each cubin, so those of two cards must differ.
        cubins = [each + bytes(held.capability) for each in found.cubins]
        return found._replace(plan=found.plan._replace(launches=launches, capability=real.capability), cubins=cubins)

    def instead(source: str, architecture: str) -> bytes:
        is_held = architecture == held.architecture
        return compiled(start * is_held + source, real.architecture if is_held else architecture)

    if held != real:
        mock.patch.object(handlers, "load", loaded).start()
        mock.patch.object(compiler, "compiled", instead).start()
    return held


@contextmanager
def planning_for(held: Gpu) -> Iterator[None]:
    with mock.patch.object(device, "present_gpu", return_value=held), jaxconv.options(target=held.architecture):
        yield


def hold(target: str) -> None:
    """For the rest of the process."""
    held = stand_in(device.needed_gpu("--limits", None), target)
    mock.patch.object(device, "present_gpu", return_value=held).start()
