"""Options that hold for a block of code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import jax

from jaxconv.fusion.jaxprs.scopes import Scope
from jaxconv.gpu import named_gpu
from jaxconv.ops.convolution import Options
from jaxconv.tuning import Tuning

# A user context is part of jit's cache key, so a function traced under other options is traced again.
_context = jax.make_user_context(Options())


def current() -> Options:
    return _context.value


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    with _context(replace(current(), **changes)), jax.named_scope(Scope.of(changes)):
        yield


def options(
    *, strict: bool | None = None, target: str | None = None, tuning: Tuning | None = None, fuse: bool | None = None
) -> AbstractContextManager[None]:
    """Sets options for the convolutions traced inside a `with` block. One that is left out keeps its value.

    Args:
      strict: If true, a CUDA lowering uses jaxconv's kernels or raises NotImplementedError. By default, what no kernel
        serves runs on lax, and so does what lax is known to run faster.
      target: The GPU architecture to plan for, such as "sm_90a". By default it is that of the first GPU, or "sm_90a"
        on a machine without one.
      tuning: Choices from `autotune` or `Tuning.load`. The planner chooses for the passes that it does not hold.
      fuse: If false, `accelerate` only replaces convolutions, and leaves all work between them to XLA.
    """
    for name, value in (("strict", strict), ("fuse", fuse)):
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    if target is not None:
        target = named_gpu(target).architecture
    if tuning is not None and not isinstance(tuning, Tuning):
        raise TypeError(f"tuning must come from jaxconv.autotune or jaxconv.Tuning.load, got {tuning!r}")
    given = {"strict": strict, "target": target, "tuning": tuning, "fuse": fuse}
    return changed(**{name: value for name, value in given.items() if value is not None})
