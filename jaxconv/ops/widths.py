"""Keeps 64-bit types in what is traced after the user's `jax.enable_x64` block has ended.

Lowering rules, transposes and the fuser all run later than the code that they stand for. With the flag off, JAX would
narrow what they compute to 32 bits without a word.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

T = TypeVar("T")

_WIDE = frozenset(["float64", "int64", "uint64", "complex128"])


def keeping(typed: Iterable[Any]) -> AbstractContextManager[Any]:
    """A context in which these arrays, abstract values or dtypes keep their width. Anything else is ignored."""
    dtypes = {each if isinstance(each, np.dtype) else getattr(each, "dtype", None) for each in typed}
    return jax.enable_x64(True) if any(str(each) in _WIDE for each in dtypes) else nullcontext()


def keeping_all_of(jaxpr: Any) -> AbstractContextManager[Any]:
    return keeping(atom.aval for each in jaxpr.eqns for atom in (*each.invars, *each.outvars))


def evaluated(closed: Any, *arguments: Any) -> list[Any]:
    """The results of a closed jaxpr. `jaxpr_as_fun` would also turn `jax_debug_nans` off."""
    with keeping_all_of(closed.jaxpr):
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arguments)


def keeps_widths(rule: Callable[..., T]) -> Callable[..., T]:
    """For a rule that JAX calls with arrays, and with records that may have an `out_dtype`."""

    @wraps(rule)
    def wrapped(*args: Any, **kwargs: Any) -> T:
        with keeping(getattr(each, "out_dtype", each) for each in jax.tree.leaves((args, kwargs))):
            return rule(*args, **kwargs)

    return wrapped


def wide(*dtypes: DTypeLike) -> jnp.dtype:
    """The type in which values of these types are summed."""
    return jnp.dtype(jnp.float64 if jnp.float64 in dtypes else jnp.float32)
