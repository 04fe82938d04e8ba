"""Keeps 64-bit types in what is traced after the user's `jax.enable_x64` block has ended.

Lowering rules, transposes and the fuser all run later than the code that they stand for. With the flag off, JAX would
narrow what they compute to 32 bits without a word.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.typing import DTypeLike

T = TypeVar("T")

_WIDE = frozenset(["float64", "int64", "uint64", "complex128"])


def keeping(typed: Iterable[Any]) -> AbstractContextManager[Any]:
    """A context in which these arrays, abstract values or dtypes keep their width. Anything else is ignored."""
    dtypes = {each if isinstance(each, np.dtype) else getattr(each, "dtype", None) for each in typed}
    return jax.enable_x64(True) if any(str(each) in _WIDE for each in dtypes) else nullcontext()


def types_in(jaxpr: Any) -> Iterator[Any]:
    return (atom.aval for each in jaxpr.eqns for atom in (*each.invars, *each.outvars))


def keeping_all_of(jaxpr: Any) -> AbstractContextManager[Any]:
    return keeping(types_in(jaxpr))


def evaluated(closed: Any, *arguments: Any) -> list[Any]:
    """The results of a closed jaxpr. `jaxpr_as_fun` would also turn `jax_debug_nans` off."""
    with keeping_all_of(closed.jaxpr):
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arguments)


def lowered(
    function: Callable[..., Sequence[Any]], ctx: mlir.LoweringRuleContext, values: Sequence[Any], *inner: Any
) -> Any:
    """Lowers a function of arrays. `inner` are types that it uses besides those of its operands and results.

    An export passes its symbolic sizes to every function, in a type that follows the flag. There only the tracing
    may change the flag.
    """
    kept = partial(keeping, [*ctx.avals_in, *(ctx.avals_out or ()), *inner])

    def traced(*operands: jax.Array) -> Sequence[Any]:
        with kept():
            return function(*operands)

    with nullcontext() if ctx.dim_var_values else kept():
        return mlir.lower_fun(traced)(ctx, *values)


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
