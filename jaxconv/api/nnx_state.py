"""Carries the state of nnx modules across a trace, which nnx does not let them be changed in."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import jax
from flax import nnx


def call_with_state(run: Callable[[Callable[[], Any]], Any], fn: Any, args: Any, kwargs: Any) -> Any:
    """`run(lambda: fn(*args, **kwargs))`. The call gets copies of the modules, and what it changes is written back."""

    def has_state(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    if isinstance(fn, MethodType) and has_state(fn.__self__):
        fn, args = fn.__func__, (fn.__self__, *args)
    leaves, tree = jax.tree.flatten((fn, args, kwargs), has_state)
    originals = [leaf for leaf in leaves if has_state(leaf)]
    if not originals:
        return run(lambda: fn(*args, **kwargs))
    graph, state = nnx.split(originals)

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        before, remaining = dict(_values(copies)), iter(copies)
        fn, args, kwargs = jax.tree.unflatten(tree, [next(remaining) if has_state(leaf) else leaf for leaf in leaves])
        result = fn(*args, **kwargs)
        # A module from an outer trace may be read, but not written.
        same = {path for path, values in _values(copies) if [*map(id, values)] == [*map(id, before.get(path, [None]))]}
        return result, nnx.state(copies, lambda path, _: path not in same)

    result, changes = run(on_copies)
    nnx.update(originals, changes)
    return result


def _values(modules: list[Any]) -> list[tuple[Any, list[Any]]]:
    return [(path, jax.tree.leaves(variable)) for path, variable in nnx.to_flat_state(nnx.state(modules))]
