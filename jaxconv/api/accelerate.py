"""Moves the lax convolutions of a function to our kernels, by tracing it and rewriting its jaxpr."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
from jax import lax

from jaxconv import internals
from jaxconv.api import escapes, options
from jaxconv.api.install import is_installed
from jaxconv.api.leftovers import Warner
from jaxconv.fusion.fuser import Fuser
from jaxconv.ops.widths import evaluated

T = TypeVar("T")

_KERAS_LOOPS = frozenset(["fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"])


def accelerate(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, with its lax convolutions on jaxconv's kernels. Wrap a whole step: `jax.jit(jaxconv.accelerate(step))`.

    Under jit, the norms, activations and residuals next to a convolution go into its kernel, unless `fuse` is off.

    It reaches into jit, scan, cond, while, checkpoint, shard_map and linear solves. It reaches the rules of a
    `custom_jvp` or a `custom_vjp` only if `fn` takes the derivative itself. `explain` lists what is left on lax.

    `fn` is traced, so its Python control flow may depend on its arguments, but not on what it computes from arrays.
    Its changes to nnx modules reach the caller. If `fn` comes from `jax.jit`, so does the result, with its options.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    if found := internals.unjitted(fn):
        return jax.jit(accelerate(found[0]), **found[1])
    if not jax.tree_util.all_leaves([fn]):  # A module stays a pytree, so that transformations can reach its arrays.
        return jax.tree_util.Partial(_call, fn)
    _check_is_no_keras_loop(fn)

    @wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> T:
        return _call(fn, *args, **kwargs)

    return accelerated


def _check_is_no_keras_loop(fn: Any) -> None:
    """Tracing one would unroll all its steps, and leave the model without its variables if that failed."""
    if "keras" not in sys.modules:
        return
    function = getattr(fn, "func", fn)
    names = {getattr(function, "__name__", ""), *getattr(getattr(function, "__code__", None), "co_names", ())}
    if loops := names & _KERAS_LOOPS:
        held = (value for _, value in escapes.reachable([getattr(function, "__self__", fn), *escapes.used_globals(fn)]))
        if any(isinstance(value, sys.modules["keras"].Model) for value in held):
            raise TypeError(
                f"fn must be a function that JAX can trace, got Keras's loop {min(loops)!r}. Call jaxconv.install() "
                "before it, or wrap the step: model.train_step = jaxconv.accelerate(model.train_step)"
            )


def _call(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if not options.current().enabled:
        return fn(*args, **kwargs)
    thunk, roots = partial(fn, *args, **kwargs), [fn, args, kwargs, *escapes.used_globals(fn)]
    if "flax.nnx" not in sys.modules:
        return _run(thunk, roots)
    from jaxconv.api import nnx_state

    return _run(nnx_state.lending(thunk, roots), roots, is_leaf=nnx_state.has_state)


def _run(thunk: Callable[[], T], roots: list[Any], is_leaf: Callable[[Any], bool] | None = None) -> T:
    """All that the thunk closes over stays as it is, so no argument has to be told from a static one.

    Values take the place of its tracers, in its result and in the objects that `roots` lead to.
    """
    roots = [*roots, *internals.haiku_state()]
    kept: list[Any] = []

    def traced(probe: Any) -> list[jax.core.Tracer]:
        trace, (leaves, tree) = internals.trace_of(probe), jax.tree.flatten(thunk(), is_leaf)
        tracers, gaps = escapes.withdraw([leaves, *roots], lambda tracer: internals.trace_of(tracer) is trace)
        kept[:] = leaves, tree, gaps
        return tracers

    jaxpr = jax.make_jaxpr(traced)(False)
    # Outside jit the equations run one by one, so those in a `jit` had better stay there.
    own = options.current()
    pairs = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
    constants = frozenset(variable for variable, value in pairs if not isinstance(value, jax.core.Tracer))
    jaxpr = Fuser(own, fuses=True, inlines=isinstance(_probe(), jax.core.Tracer), constants=constants)(jaxpr)
    if own.strict and not is_installed():
        jaxpr = Warner()(jaxpr)
    leaves, tree, gaps = kept
    kept.clear()  # JAX's caches hold on to `traced`.
    escapes.fill(gaps, evaluated(jaxpr, False))
    return jax.tree.unflatten(tree, leaves)


def _probe() -> jax.Array:
    """A tracer if a jaxpr is being traced, and otherwise an array."""
    return lax.iota("int32", 1)
