"""Lets idle cores compile the kernel of each call as soon as it is decided, while the planner goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import jax

from jaxconv import disk_cache
from jaxconv.fusion.schedule.calls import Call
from jaxconv.plan import UnservedError
from jaxconv.runtime import compiler, device


@contextmanager
def head_start() -> Iterator[Callable[[Call], None]]:
    """It is a guess, since a call may yet get or become a prologue. It is not made where lowering would plan anew.

    While the cache has had every answer, it will have the kernels too, and reading them now would only slow the fuser.
    """
    with compiler.ahead() as submit:

        def start(call: Call) -> None:
            if not disk_cache.missed.is_set():
                return
            options = call.convolution.options if call.entry else call.space.options
            is_anew = options.target or options.tuning or (call.entry and call.convolution.fills)
            if not is_anew and jax.device_count() == 1 and (gpu := device.present_gpu()):
                with suppress(UnservedError):
                    plan = options.plan(call.problem, gpu) if call.entry else options.plan_sweep(call.sweep, gpu)
                    for launch in plan.launches:
                        submit(launch.source, gpu.architecture)

        yield start
