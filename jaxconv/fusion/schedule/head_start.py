"""Lets idle cores compile the kernel of each pass as soon as its epilogue is decided, while the planner goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import jax

from jaxconv.fusion.schedule.calls import Call
from jaxconv.plan import UnservedError
from jaxconv.runtime import compiler, device


@contextmanager
def head_start() -> Iterator[Callable[[Call], None]]:
    """It is a guess, since the pass may yet get a prologue. It is not made where lowering would plan anew."""
    with compiler.ahead() as submit:

        def start(call: Call) -> None:
            options = call.convolution.options
            if options.target or options.tuning or call.convolution.fills or jax.device_count() > 1:
                return
            if gpu := device.present_gpu():
                with suppress(UnservedError):
                    for launch in options.plan(call.problem, gpu).launches:
                        submit(launch.source, gpu.architecture)

        yield start
