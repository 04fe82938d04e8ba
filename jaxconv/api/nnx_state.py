"""Carries the state of nnx modules across a trace, which nnx does not let them be changed in."""

from collections.abc import Callable
from itertools import compress
from types import MethodType
from typing import Any

import jax
from flax import nnx

_GAP = object()  # Holds the place of a module.


def call_with_state(run: Callable[[Callable[[], Any]], Any], fn: Any, args: Any, kwargs: Any) -> Any:
    """`run(lambda: fn(*args, **kwargs))`. The call gets copies of the modules, and what it changes is written back.

    nnx writes back whole the modules that the call returns or restructures. The others get only their new values.
    """
    if isinstance(fn, MethodType) and _has_state(fn.__self__):
        fn, args = fn.__func__, (fn.__self__, *args)
    call, tag = (fn, args, kwargs), object()
    if not (originals := _modules(call)):
        return run(lambda: fn(*args, **kwargs))
    writable = [*map(_is_writable, originals)]

    def on_copies(given: Any) -> tuple[Any, Any, Any]:
        with nnx.merge_context(tag, inner=True) as context:
            copies = context.merge(*given)
        graphs, before = [*map(nnx.graphdef, copies)], dict(_values(copies))
        fn, args, kwargs = _with_modules(call, copies)
        result = fn(*args, **kwargs)
        is_whole = [may and nnx.graphdef(copy) != old for may, copy, old in zip(writable, copies, graphs, strict=True)]
        returned = _modules(result) if all(writable) else []
        with nnx.split_context(tag) as context:
            whole = context.split((returned, [*compress(copies, is_whole)]))
        others = [None if skipped else copy for copy, skipped in zip(copies, is_whole, strict=True)]
        same = {path for path, values in _values(others) if [*map(id, values)] == [*map(id, before.get(path, [None]))]}
        return _with_modules(result, [_GAP] * len(returned)), nnx.state(others, lambda path, _: path not in same), whole

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            given = context.split(originals)
        result, values, whole = run(lambda: on_copies(given))
        nnx.update(originals, values)
        with nnx.merge_context(tag, inner=False) as context:
            return _with_modules(result, context.merge(*whole)[0])


def _has_state(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable) or value is _GAP


def _is_writable(module: Any) -> bool:
    """One from an outer trace may only be read. nnx has no public way to ask, and empties it in an attempt to write."""
    traces = (
        getattr(node, "_trace_state", None) or getattr(getattr(node, "_pytree__state", None), "trace_state", None)
        for _, node in nnx.iter_graph(module)
        if _has_state(node)
    )
    return all(trace and trace.is_valid() for trace in traces)


def _modules(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, _has_state) if _has_state(leaf)]


def _with_modules(tree: Any, modules: list[Any]) -> Any:
    """With these in the place of its first modules."""
    remaining = iter(modules)
    return jax.tree.map(lambda leaf: next(remaining, leaf) if _has_state(leaf) else leaf, tree, is_leaf=_has_state)


def _values(modules: list[Any]) -> list[tuple[Any, list[Any]]]:
    return [(path, jax.tree.leaves(variable)) for path, variable in nnx.to_flat_state(nnx.state(modules))]
