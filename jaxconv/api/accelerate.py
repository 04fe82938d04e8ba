"""Moves the lax convolutions of a function to our kernels, by rewriting its jaxpr."""

import copy
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from jaxconv.api import options
from jaxconv.api.arguments import Call
from jaxconv.api.policies import AsForLax
from jaxconv.api.rewrite import convolve

T = TypeVar("T")

# Outside jit, an inner jit is compiled again unless it gets the same jaxpr as before. None stands for no change.
_rewritten: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def accelerate(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, with its lax convolutions on jaxconv's kernels.

    It reaches into jit, scan, cond, while, checkpoint and shard_map, but not into the rules of a `custom_jvp` or a
    `custom_vjp`. `explain` lists what is left on lax. `fn` is traced, so its Python control flow may depend on its
    arguments, but not on what it computes from arrays. Changes to the state of nnx modules reach the caller if the
    modules are among the arguments, or if `fn` is one of them or its method.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    if not jax.tree_util.all_leaves([fn]):  # A module stays a pytree, so that transformations can reach its arrays.
        return jax.tree_util.Partial(_call, fn)

    @wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> T:
        return _call(fn, *args, **kwargs)

    return accelerated


def _call(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if "flax.nnx" not in sys.modules:
        return _run(lambda: fn(*args, **kwargs))
    from jaxconv.api.nnx_state import call_with_state

    return call_with_state(_run, fn, args, kwargs)


def _run(thunk: Callable[[], T]) -> T:
    """All that the thunk closes over stays as it is, so no argument has to be told from a static one."""
    returned: list[Any] = []

    def traced() -> dict[int, jax.core.Tracer]:
        leaves, tree = jax.tree.flatten(thunk())
        tracers = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        returned[:] = [None if index in tracers else leaf for index, leaf in enumerate(leaves)], tree, list(tracers)
        return tracers

    computed = jaxpr_as_fun(_rewrite(jax.make_jaxpr(traced)()))()
    leaves, tree, indices = returned
    for index, value in zip(indices, computed, strict=True):
        leaves[index] = value
    return jax.tree.unflatten(tree, leaves)


def _rewrite(value: Any) -> Any:
    """Rewrites the jaxprs in a parameter of an equation. A value with no convolution in it is returned itself."""
    if type(value) in (tuple, list):
        items = [_rewrite(item) for item in value]
        return value if _are_same(items, value) else type(value)(items)
    if isinstance(value, jax.stages.Traced):
        return _rewrite_traced(value)
    if hasattr(value, "expand") and isinstance(getattr(value, "params", None), dict):
        return _rewrite_high_primitive(value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    known = _rewritten.setdefault(value, {})
    if options.current() not in known:
        known[options.current()] = _rewrite_jaxpr(value)
    return known[options.current()] or value


def _rewrite_jaxpr(jaxpr: Any) -> Any:
    equations = [_rewrite_equation(equation) for equation in jaxpr.eqns]
    if _are_same(equations, jaxpr.eqns):
        return None
    return (
        jaxpr.replace(eqns=equations)
        if isinstance(jaxpr, Jaxpr)
        else jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=equations))
    )


def _rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is lax.conv_general_dilated_p:
        with equation.ctx.manager, jax.disable_jit(False):
            jitted = jax.jit(partial(convolve, call=Call.of(equation), forward_mode=True, may_be_gradient=True))
            (ours,) = jax.make_jaxpr(jitted)(*(variable.aval for variable in equation.invars)).eqns
        return equation.replace(primitive=ours.primitive, params=ours.params)
    parameters = _rewrite_parameters(equation.params)
    return equation if parameters is equation.params else equation.replace(params=parameters)


def _rewrite_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    rewritten = {name: _rewrite(value) for name, value in parameters.items()}
    if _are_same(rewritten.values(), parameters.values()):
        return parameters
    # JAX knows some policies by their identity, and these do not depend on the primitive.
    if rewritten.get("policy") not in (None, jax.checkpoint_policies.everything_saveable):
        rewritten["policy"] = AsForLax(rewritten["policy"])
    return rewritten


def _rewrite_high_primitive(primitive: Any) -> Any:
    """With `jax_remat3` or `jax_custom_vjp3` on, the body is in such an object, whose parameters are attributes too."""
    if (parameters := _rewrite_parameters(primitive.params)) is primitive.params:
        return primitive
    rewritten = copy.copy(primitive)
    vars(rewritten).update(parameters, params=parameters)
    return rewritten


def _rewrite_traced(traced: Any) -> Any:
    if _rewrite(traced.jaxpr) is traced.jaxpr:
        return traced
    args, kwargs = jax.tree.unflatten(traced.in_tree, traced.jaxpr.in_avals)
    return jax.jit(lambda *args, **kwargs: _run(lambda: traced(*args, **kwargs))).trace(*args, **kwargs)


def _are_same(these: Any, those: Any) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))
