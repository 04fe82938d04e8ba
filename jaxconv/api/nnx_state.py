"""Lets a traced function change nnx modules, as it could if it were not traced.

Each module and variable records the trace that it belongs to, and nnx refuses changes from any other. Its own
transformations work on copies, which would lose the identity of modules and of the containers around them. So the
modules are lent to the function's trace, for which nnx has no public way.
"""

from collections.abc import Callable
from threading import RLock
from typing import Any, TypeVar

import jax
from flax import errors, nnx

from jaxconv import internals
from jaxconv.api import escapes

T = TypeVar("T")

_LENDING = RLock()  # Threads may share a module, and it can belong to only one trace at a time.


def has_state(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def lending(thunk: Callable[[], T], roots: list[Any]) -> Callable[[], T]:
    """The thunk, with the modules that `roots` lead to on loan. Those that it makes go to the current trace."""
    state_type: Any = internals.nnx_trace_state()
    outer = state_type().jax_trace

    def lent() -> T:
        inner, results = state_type().jax_trace, []
        with _LENDING:
            before = [*escapes.reachable(roots)]
            traces = {id(each): (each, each.jax_trace) for _, each in before if isinstance(each, state_type)}
            slots = [(holder, value) for holder, value in before if isinstance(holder.owner, nnx.Variable)]
            nodes = {id(holder.owner): holder.owner for holder, _ in before if has_state(holder.owner)}
            foreign = [(each, jax.tree.leaves(each)) for each in nodes.values() if _trace_of(each) != outer]
            for each, _ in traces.values():
                internals.set_nnx_trace(each, inner)
            try:
                results.append(thunk())
                for node, leaves in foreign:
                    _check_is_unchanged(node, leaves)
            except BaseException:  # No value will take the place of the tracers.
                for holder, value in slots:
                    holder.put(value)
                raise
            finally:
                for _, each in escapes.reachable([results, *roots]):
                    if isinstance(each, state_type) and each.jax_trace == inner:
                        internals.set_nnx_trace(each, outer)
                for each, trace in traces.values():
                    internals.set_nnx_trace(each, trace)
        return results[0]

    return lent


def _trace_of(node: Any) -> Any:
    return internals.nnx_trace_of(node, is_variable=isinstance(node, nnx.Variable))


def _check_is_unchanged(node: Any, leaves: list[Any]) -> None:
    """One from further out may be read and differentiated, but a new value would be a leaked tracer."""
    if [*map(id, jax.tree.leaves(node))] != [*map(id, leaves)]:
        raise errors.TraceContextError(f"Cannot mutate {type(node).__name__} from a different trace level")
